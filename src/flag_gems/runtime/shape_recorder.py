"""Appends a run's calls to the file that FLAGGEMS_RECORD_SHAPES names. Only plan-cache misses get here."""

import contextlib
import logging
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from flag_gems.backends.files import MOST_BYTES
from flag_gems.runtime.plan import Plan
from flag_gems.runtime.planning import case_of
from flag_gems.runtime.registry import OPS, Op
from flag_gems.runtime.shapes_file import HEADER, ExactCall, Workload, as_line, exact_line
from flag_gems.runtime.signature import call_device
from flag_gems.runtime.torch_adapter import tree_leaves
from flag_gems.runtime.triton_adapter.compiler import compiled_form

VARIABLE = "FLAGGEMS_RECORD_SHAPES"

_recorded: set[tuple[str, Hashable]] = set()
_abandoned: set[str] = set()


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def record(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan, tf32: bool) -> None:
    """Keeps the first call of each shape class, for the tuner, and the first to need each compilation, for
    precompiling. So growing lengths add few lines.
    """
    path = os.environ.get(VARIABLE)
    if not path or path in _abandoned or op.name not in OPS:
        return
    lines = []
    # A call that a file cannot hold is left out. It must not stop the run.
    with contextlib.suppress(TypeError, yaml.YAMLError):
        if _any_new(path, [(op.name, plan.shape_class)]):
            lines.append(as_line(Workload(op, case_of(op, args, kwargs), tf32)))
    with contextlib.suppress(TypeError):
        # Under TRITON_INTERPRET a kernel has no compiled form.
        if _any_new(path, [compiled_form(x) for x in plan.launches if hasattr(x.kernel, "params")]):
            lines.append(exact_line(_exact(op, args, kwargs, tf32)))
    try:
        for line in lines:
            _append(Path(os.path.expanduser(path)), line)
    except (OSError, ValueError) as error:
        _abandoned.add(path)
        logging.getLogger("flag_gems").warning(
            "flag_gems records no shapes in %s=%s: %s", VARIABLE, path, error
        )


def _any_new(path: str, keys: Sequence[Hashable]) -> bool:
    new = {(path, key) for key in keys} - _recorded
    _recorded.update(new)
    return bool(new)


def _exact(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], tf32: bool) -> ExactCall:
    # An overload's form of an op names that overload alone.
    overload = op.aten[0] if op is not OPS[op.name] and len(op.aten) == 1 else None
    device = call_device(tree_leaves((args, kwargs)))
    settings = tf32, torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return ExactCall(
        op, overload, case_of(op, args, kwargs), *settings, None if device.type == "cpu" else device
    )


def _append(path: Path, line: str) -> None:
    import filelock  # Slow to import, and few runs record.

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock", timeout=30), path.open("a+b") as file:
        file.seek(0)
        present = file.read(MOST_BYTES)
        if len(present) + len(HEADER) + len(line) > MOST_BYTES:
            raise ValueError(f"the file would pass the limit of {MOST_BYTES // 2**20} MiB")
        start, *calls = present.split(b"\n- ")
        as_written = start + b"\n" == HEADER.encode() and all(call.startswith(b"{") for call in calls)
        if present and not (as_written and present.endswith(b"}\n")):
            raise ValueError("the file is not as a recording left it; name a new one")
        if line.encode() not in present:
            file.write(((HEADER if not present else "") + line).encode())
