"""Appends a run's calls to the file that FLAGGEMS_RECORD_SHAPES names. Only plan-cache misses get here."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from flag_gems.runtime.plan import Plan
from flag_gems.runtime.registry import Case, Op
from flag_gems.runtime.shapes_file import HEADER, Workload, as_line
from flag_gems.runtime.signature import describe

VARIABLE = "FLAGGEMS_RECORD_SHAPES"

_recorded: set[tuple[str, str, str]] = set()
_abandoned: set[str] = set()


def record(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan, tf32: bool) -> None:
    """Keeps the first call of each shape class, so that growing lengths add few lines."""
    path = os.environ.get(VARIABLE)
    if not path or path in _abandoned or plan.choice is None:
        return
    if (key := (path, op.name, plan.choice.shape_class)) in _recorded:
        return
    _recorded.add(key)
    line = as_line(Workload(op, _case(op, args, kwargs), tf32))
    try:
        _append(Path(os.path.expanduser(path)), line)
    except (OSError, ValueError) as error:
        _abandoned.add(path)
        logging.getLogger("flag_gems").warning(
            "flag_gems records no shapes in %s=%s: %s", VARIABLE, path, error
        )


def _case(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Case:
    # With no run-time scalars, numbers keep their values instead of becoming specs.
    spec_args, spec_kwargs, _ = describe(replace(op, runtime_scalars=frozenset()), args, kwargs)
    return Case("", tuple(spec_args), spec_kwargs)


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock", timeout=30), path.open("a+b") as file:
        file.seek(0)
        present = file.read()
        start, *calls = present.split(b"\n- ")
        as_written = start + b"\n" == HEADER.encode() and all(call.startswith(b"{") for call in calls)
        if present and not (as_written and present.endswith(b"}\n")):
            raise ValueError("the file is not as a recording left it; name a new one")
        if line.encode() not in present:
            file.write(((HEADER if not present else "") + line).encode())
