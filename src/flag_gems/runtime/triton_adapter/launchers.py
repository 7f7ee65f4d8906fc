"""Two ways to launch on a device: straight into the compiled kernel's launcher, or as any script would."""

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

_STREAM = 3  # Its place among a launcher's arguments.


def public_launch(launch: Launch) -> Action:
    """Works on every Triton, but binds and specialises the arguments again at each call."""
    start = launch.kernel[(launch.programs,)]

    def view(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
        offset = tensor.storage_offset() + spec.offset
        return tensor.as_strided(spec.shape, spec.strides, offset) if spec.offset else tensor

    return lambda slots: start(**resolve(launch, slots, view), **launch.options)


def direct_launch(launch: Launch, compiled: Any, device: torch.device) -> Action:
    """Builds the launcher's argument list once; a call fills in the stream, addresses and scalars."""
    typed, run = declared_parameters(launch, compiled), compiled.run
    if any(isinstance(value, DescriptorSpec) for _, value in typed):
        typed = machine_parameters(launch, compiled)
        run = _launcher_for(tuple(kind for kind, _ in typed), compiled)

    template = [launch.programs, 1, 1, None, compiled.function, compiled.packed_metadata, None, None, None]
    pointers: list[tuple[int, int, int]] = []
    scalars: list[tuple[int, int, type]] = []
    maps: list[tuple[int, int, TensorMap]] = []
    for _, value in typed:
        place = len(template)
        if isinstance(value, TensorSpec):
            pointers.append((place, value.slot, value.offset * value.dtype.itemsize))
        elif isinstance(value, ScalarSpec):
            scalars.append((place, value.slot, value.kind))
        elif isinstance(value, TensorMap):
            maps.append((place, value.spec.tensor.slot, value))
        template.append(value)
    current_stream, index = triton.runtime.driver.active.get_current_stream, device.index or 0

    # Holding `compiled` keeps its module loaded.
    def action(slots: list[Any], compiled: Any = compiled) -> None:
        arguments = template.copy()
        arguments[_STREAM] = current_stream(index)
        for place, slot, offset in pointers:
            arguments[place] = slots[slot].data_ptr() + offset
        for place, slot, kind in scalars:
            arguments[place] = kind(slots[slot])
        for place, slot, tensor_map in maps:
            arguments[place] = _encode(tensor_map, slots[slot].data_ptr(), index)
        run(*arguments)

    return action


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
