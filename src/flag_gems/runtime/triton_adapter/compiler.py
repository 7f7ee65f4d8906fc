"""Compiles what a plan launches, for the current device or for a chip that is not there."""

import contextlib
import functools
import importlib
import io
import signal
import subprocess
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.program import placeholders
from flag_gems.runtime.specs import DescriptorSpec, ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter import language_lock

# triton-ascend 3.2.0 reads freed memory as its table of offsets grows. On a kernel that makes it grow at the
# wrong value, about one run in 200 crashes.
_RETRIES_AFTER_A_CRASH = 2


def compile_launch(launch: Launch) -> Any:
    """Specialises and caches exactly as `kernel[grid](...)` would, and launches nothing."""
    with language_lock:
        for _ in range(_RETRIES_AFTER_A_CRASH):
            try:
                return _compile(launch)
            except Exception as error:
                if not _is_crash(error.__context__):
                    raise
        return _compile(launch)


def _is_crash(cause: BaseException | None) -> bool:
    return isinstance(cause, subprocess.CalledProcessError) and cause.returncode == -signal.SIGSEGV


def _compile(launch: Launch) -> Any:
    return launch.kernel.run(grid=(launch.programs,), warmup=True, **placeholders(launch), **launch.options)


def warm_caches(launch: Launch) -> None:
    """For the workers of a thread that holds `language_lock`. Some Tritons build a launcher in C, too."""
    compiled = _compile(launch)
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def load(compiled: Any) -> None:
    """Puts a kernel on the current device; raises if it does not fit."""
    compiled._init_handles()


@dataclass(frozen=True)
class _AbsentDevice:
    """As much of a Triton driver as compiling needs."""

    target: Target

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self.target.compiler, self.target.arch, self.target.warp_size)

    def get_current_device(self) -> str:
        return self.target.name  # Triton keeps one kernel cache for each value.

    def get_current_stream(self, device: object = None) -> int:
        return 0


def compile_offline(launch: Launch, target: Target) -> Any:
    """Triton's active driver is swapped meanwhile, so no other thread may be launching."""
    drivers = triton.runtime.driver
    with language_lock:
        before = dict(vars(drivers))
        drivers.set_active(_AbsentDevice(target))
        try:
            return compile_launch(launch)
        finally:
            vars(drivers).update(before)


# Compiler options that only some of Triton's code generators take.


def subnormal_options(target: Target) -> Mapping[str, bool]:
    """By default NVIDIA's math library flushes subnormals, so that floor(-1e-40) is 0. PyTorch's does not."""
    return {"enable_reflect_ftz": False} if target.compiler == "cuda" and _has_ftz_option() else {}


@functools.cache
def _has_ftz_option() -> bool:
    try:
        compiler = importlib.import_module("triton.backends.nvidia.compiler")
    except ImportError:  # A fork that plans for an NVIDIA chip, and cannot compile for one.
        return False
    return hasattr(compiler.CUDAOptions, "enable_reflect_ftz")


# Tells, without compiling, which launches would share a compiled kernel.


def compiled_form(launch: Launch) -> Hashable:
    """Launches with equal forms compile to the same code. The converse need not hold."""
    values = zip(launch.kernel.params, launch.arguments.values(), strict=True)
    arguments = (
        repr(value) if parameter.is_constexpr else _seen(value, not parameter.do_not_specialize)
        for parameter, value in values
    )
    return launch.kernel.fn, tuple(launch.options.items()), *arguments


def _seen(value: Any, specialised: bool) -> Hashable:
    match value:
        case TensorSpec():
            # AMD's compiler addresses a tensor of under 2 GiB with other instructions.
            return value.dtype, value.aligned, value.span * value.dtype.itemsize < 2**31
        case DescriptorSpec():
            return value.tensor.dtype, value.block, value.ragged
        case ScalarSpec():
            return value.kind
        case int() if not isinstance(value, bool):
            return -(2**31) <= value < 2**31, specialised and value == 1, specialised and value % 16 == 0
    return type(value).__name__


# Takes compiled kernels out of Triton's disk cache, and offers it others that were taken out elsewhere.


@contextlib.contextmanager
def looking_first(find: Callable[[str], dict[str, str] | None]) -> Iterator[None]:
    """`find` goes from Triton's key for a kernel to its files. What it finds is loaded, not compiled."""
    compiler: Any = importlib.import_module("triton.compiler.compiler")

    def cache_for(key: str) -> Any:
        cache = own(key)
        if files := find(key):
            cache.get_group = lambda name: files
        return cache

    with language_lock:
        own, compiler.get_cache_manager = compiler.get_cache_manager, cache_for
        try:
            yield
        finally:
            compiler.get_cache_manager = own


def cached_files(compiled: Any) -> tuple[str, list[Path], list[Path]]:
    """Its key, the files that loading it takes, and the compiler's intermediate ones."""
    files = [Path(file) for file in compiled.metadata_group.values()]
    needed = [x for x in files if x.suffix == ".json" or compiled.asm.get(x.suffix[1:]) is compiled.kernel]
    return compiled.hash, needed, [file for file in files if file not in needed]


# Runs triton-ascend as far as it goes with no NPU and no CANN.


class _Lowered(BaseException):
    """Leaves Triton's pipeline, past its handlers, before it records a kernel with no binary in its cache."""


def lower_to_linalg(launch: Launch, target: Target) -> str:
    """The IR that triton-ascend would hand to the vendor's `bishengir-compile`."""
    backend = triton.backends.backends["ascend"].compiler
    add_stages = backend.add_stages

    def leave(linalg: str, metadata: Any) -> None:
        raise _Lowered(linalg)

    def add_stages_up_to_binary(self: Any, stages: dict[str, Any], options: Any) -> None:
        add_stages(self, stages, options)
        stages["npubin"] = leave

    with (
        language_lock,
        mock.patch.object(backend, "add_stages", add_stages_up_to_binary),
        contextlib.redirect_stdout(io.StringIO()),  # It prints advice about `num_warps` for every kernel.
    ):
        try:
            return compile_offline(launch, target).asm["ttadapter"]
        except _Lowered as lowered:
            return lowered.args[0]
