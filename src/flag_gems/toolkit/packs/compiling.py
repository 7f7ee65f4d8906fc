"""Precompiles a pack's kernels for a target."""

import contextlib
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton

from flag_gems.backends import Target
from flag_gems.runtime import tuning
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.packs import loading
from flag_gems.runtime.packs.discovery import Pack
from flag_gems.runtime.plan import Decline, Launch
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.shapes_file import ExactCall
from flag_gems.runtime.triton_adapter.compiler import cached_files, compile_offline, compiled_form
from flag_gems.runtime.tuning_table import TableError, read_table
from flag_gems.templates.forms import form
from flag_gems.toolkit.audit.calls import plan_calls
from flag_gems.toolkit.verify.trials import tensors_of

# Which launches to precompile for a target.

_DTYPES = ("bfloat16", "float16", "float32")


def launches_for(target: Target, pack: Pack, recorded: Sequence[ExactCall]) -> list[Launch]:
    """One for each compilation, with the heuristic's tiles and with those of each tuning table at hand."""
    found = (
        launch
        for chip in (None, *_tuned_chips())
        for tuned in [replace(target, device_name=chip)]
        for launch in (*_declared(tuned, pack), *_recorded(tuned, recorded, pack.dtypes))
    )
    return list({compiled_form(launch): launch for launch in found}.values())


def _tuned_chips() -> list[str]:
    chips = set()
    for path in (path for folder in tuning.table_folders() for path in folder.glob("*.json")):
        with contextlib.suppress(TableError):
            if (table := read_table(path)) and path.name == tuning.table_name(table.chip):
                chips.add(table.chip)
    return sorted(chips)


def _declared(target: Target, pack: Pack) -> Iterator[Launch]:
    """The pack's cases, and those cases unaligned, strided, with 64-bit indices and with TF32."""
    dtypes = [name for name in pack.dtypes or _DTYPES if name in target.dtypes]
    for declaration in loading.declarations(pack):
        # Tables know an override by the name of the op that it overrides.
        name = (loading.host_of(declaration) or declaration).name
        op = replace(declaration.alone, name=name, providers=[loading.provider_of(pack, declaration)])
        for call in plan_calls([op], dtypes, target, exhaustive=True):
            yield from call.plan.launches if call.plan else ()


def _recorded(target: Target, calls: Sequence[ExactCall], dtypes: Sequence[str]) -> Iterator[Launch]:
    for call in calls:
        floats = {x.dtype for x in tensors_of(call.case) if x.dtype.is_floating_point}
        if dtypes and floats and floats.isdisjoint(getattr(torch, name) for name in dtypes):
            continue
        op = form(call.op, call.overload) if call.overload else call.op
        conditions = Conditions(target, call.tf32, call.deterministic, call.default_dtype, device=call.device)
        with contextlib.suppress(Decline):  # This target leaves the call to PyTorch.
            yield from make_plan(op, call.case.args, call.case.kwargs, conditions).launches


# Compiles one target's launches in worker processes, since a compiler that fails may abort its own.

_MAKE_BINARIES = ("cuda", "hip")


class TargetFailure(Exception):
    """A target has no complete set of kernels. The log has the details."""


@dataclass(frozen=True)
class Compiled:
    key: str
    name: str
    needed: list[Path]
    intermediate: list[Path]

    def copy(self, files: Sequence[Path], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)


def compile_all(launches: Sequence[Launch], target: Target, jobs: int, log: Path) -> list[Compiled]:
    """Appends a line for each kernel to `log`, and whatever the compiler prints."""
    if target.compiler not in _MAKE_BINARIES:
        raise TargetFailure(f"no compiler makes binaries for {target.name} without its device")
    if not launches:
        raise TargetFailure(f"no call plans a kernel for {target.name}")
    try:
        with ProcessPoolExecutor(
            min(jobs, len(launches)),
            mp_context=multiprocessing.get_context("fork"),
            initializer=_start_worker,
            initargs=(launches, target, log),
        ) as pool:
            results = list(pool.map(_compile, range(len(launches))))
    except BrokenProcessPool:
        raise TargetFailure("the compiler crashed") from None
    if failures := [result for result in results if isinstance(result, str)]:
        raise TargetFailure(f"{len(failures)} of {len(results)} kernels failed, first {failures[0]}")
    return list({result.key: result for result in results if isinstance(result, Compiled)}.values())


_assignment: list[tuple[Launch, Target]] = []
"""A worker's. It arrives by fork, because kernels cannot be pickled."""


def _start_worker(launches: Sequence[Launch], target: Target, log: Path) -> None:
    _assignment[:] = [(launch, target) for launch in launches]
    sys.stdout = sys.stderr = file = log.open("a", buffering=1, encoding="utf-8")
    for descriptor in (1, 2):  # The compiler's passes write to these directly.
        os.dup2(file.fileno(), descriptor)


def _compile(index: int) -> Compiled | str:
    launch, target = _assignment[index]
    name = launch.kernel.fn.__name__
    try:
        compiled = compile_offline(launch, target)
        if compiled is None:
            raise RuntimeError("nothing is compiled while TRITON_INTERPRET is set")
        if compiled.metadata.shared > target.shared_memory:
            raise triton.OutOfResources(compiled.metadata.shared, target.shared_memory, "shared memory")
    except Exception as error:  # Each stage of each compiler raises a type of its own.
        print(f"{name}: {type(error).__name__}: {error}")
        return f"{name}: {(str(error).strip().splitlines() or [type(error).__name__])[-1]}"
    key, needed, intermediate = cached_files(compiled)
    print(f"{name}: compiled as {key}, with {compiled.metadata.shared} bytes of shared memory")
    return Compiled(key, name, needed, intermediate)
