"""Compiles one target's launches in worker processes, since a compiler that fails may abort its own."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import triton

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter.compiler import compile_offline
from flag_gems.runtime.triton_adapter.kernel_cache import cached_files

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
