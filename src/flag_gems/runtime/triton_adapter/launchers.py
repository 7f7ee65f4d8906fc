"""Two ways to launch on a device: straight into the compiled kernel's launcher, or as any script would."""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import triton

from flag_gems.runtime.arguments import descriptor, pointer, resolve
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.program import Action
from flag_gems.runtime.specs import DescriptorSpec, ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter.parameters import TensorMap, declared_parameters, machine_parameters

_STREAM = object()
_ALLOCATED_AT_LAUNCH = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")


def public_launch(launch: Launch) -> Action:
    """Works on every Triton, but binds and specialises the arguments again at each call."""
    start = launch.kernel[(launch.programs,)]

    def view(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
        offset = tensor.storage_offset() + spec.offset
        return tensor.as_strided(spec.shape, spec.strides, offset) if spec.offset else tensor

    return lambda slots: start(**resolve(launch, slots, view), **launch.options)


def direct_launch(launch: Launch, compiled: Any, device: torch.device) -> Action:
    """Writes the launcher's call out as one expression, with blanks for the stream, addresses and scalars."""
    typed, run = declared_parameters(launch, compiled), compiled.run
    if any(isinstance(value, DescriptorSpec) for _, value in typed):
        typed = machine_parameters(launch, compiled)
        run = _launcher_for(tuple(kind for kind, _ in typed), compiled)
    head = [launch.programs, 1, 1, _STREAM, compiled.function, compiled.packed_metadata, None, None, None]
    run, head, nested = _unwrapped(run, head, compiled.metadata)

    # Holding `compiled` keeps its module loaded.
    names = {"run": run, "encode": _encode, "compiled": compiled}
    current_stream, index = triton.runtime.driver.active.get_current_stream, device.index or 0

    def named(value: Any) -> str:
        names[name := f"value{len(names)}"] = value
        return name

    def expression(value: Any) -> str:
        match value:
            case TensorSpec(slot=slot, offset=offset, dtype=dtype):
                return f"slots[{slot}].data_ptr()" + (f" + {offset * dtype.itemsize}" if offset else "")
            case ScalarSpec(slot, kind):
                return f"{named(kind)}(slots[{slot}])"
            case TensorMap(spec):
                return f"encode({named(value)}, slots[{spec.tensor.slot}].data_ptr(), {index})"
        if value is _STREAM:
            return f"{named(current_stream)}({index})"
        return repr(value) if value is None or type(value) is int else named(value)

    arguments = "".join(f"{expression(value)}, " for _, value in typed)
    call = ", ".join([*map(expression, head), f"({arguments})" if nested else arguments])
    return eval(f"lambda slots: run({call})", names)


def _unwrapped(run: Any, head: list[Any], metadata: Any) -> tuple[Any, list[Any], bool]:
    """The C function under NVIDIA's launcher, what precedes the kernel's arguments in a call of it, and
    whether those follow as one tuple. For most kernels the Python wrapper adds only time.
    """
    allocates = any(getattr(metadata, name, None) for name in _ALLOCATED_AT_LAUNCH)
    if type(run).__module__ != "triton.backends.nvidia.driver" or allocates:
        return run, head, False
    # Versions differ in how they arrange the call, so a copy of the wrapper is asked to show it.
    calls: list[tuple[Any, ...]] = []
    spy, argument = copy.copy(run), object()
    spy.launch = lambda *arguments: calls.append(arguments)
    spy(*head, argument)
    *arranged, last = calls[0]
    if last not in (argument, (argument,)):
        return run, head, False
    return run.launch, arranged, last is not argument


# Encoding costs more than the rest of a launch, and torch's allocator hands out the same addresses again.
@functools.lru_cache(maxsize=16384)
def _encode(tensor_map: TensorMap, address: int, device: int) -> Any:
    spec = tensor_map.spec
    # Encoding needs a current context, which one of autograd's threads may not have yet.
    torch.cuda.set_device(device)
    return _expander()(descriptor(spec, pointer(spec.tensor, address)), tensor_map.metadata)[0]


@functools.cache
def _expander() -> Callable[[Any, Any], list[Any]]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
    return lambda described, metadata: make_tensordesc_arg(described, metadata, *unused)


@functools.cache
def _launcher_for(kinds: tuple[str, ...], compiled: Any) -> Any:
    """Triton's own launcher, less the wrapper that encodes every descriptor at every call."""
    source = types.SimpleNamespace(signature=dict(enumerate(kinds)), constants={})
    return triton.runtime.driver.active.launcher_cls(source, compiled.metadata._replace(tensordesc_meta=None))
