"""The ways to launch a compiled kernel on a device."""

import collections
import copy
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from packaging.version import Version

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.program import Action, descriptor, pointer, resolve
from flag_gems.runtime.specs import DescriptorSpec, ScalarSpec, TensorSpec
from flag_gems.runtime.unrolling import Source

# A launch's arguments as the compiled kernel takes them, each with Triton's name for its type.

Typed = list[tuple[str, Any]]


@dataclass(frozen=True, eq=False)
class TensorMap:
    """The 128 bytes that describe a tensor to TMA."""

    spec: DescriptorSpec
    metadata: Any
    """The compiler's choices: the box, the swizzle and the element type."""


def declared_parameters(launch: Launch, compiled: Any) -> Typed:
    """Triton's versions differ in whether constants are among them, and in how the signature names them."""
    names = launch.kernel.arg_names
    return [
        (kind, launch.arguments[names[key] if isinstance(key, int) else key])
        for key, kind in compiled.src.signature.items()
    ]


def machine_parameters(launch: Launch, compiled: Any) -> Typed:
    """With no constants, and with a map, a shape and strides for each descriptor."""
    metadata = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    expanded: Typed = []
    for kind, value in declared_parameters(launch, compiled):
        if isinstance(value, DescriptorSpec):
            expanded.append(("nvTmaDesc", TensorMap(value, next(metadata))))
            shape, strides, _ = value.geometry
            expanded += [*(("i32", size) for size in shape), *(("i64", stride) for stride in strides)]
        elif kind != "constexpr":
            expanded.append((kind, value))
    return expanded


# Two ways to launch on a device: straight into the compiled kernel's launcher, or as any script would.

_STREAM = object()
_ALLOCATED_AT_LAUNCH = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
_MOST_ENCODED = 16384
_encoded_in_order: collections.deque[tuple[dict[int, Any], int]] = collections.deque()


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

    source = Source()
    named, current_stream, index = (
        source.named,
        triton.runtime.driver.active.get_current_stream,
        device.index or 0,
    )

    def expression(value: Any) -> str:
        match value:
            case TensorSpec(slot=slot, offset=offset, dtype=dtype):
                return f"slots[{slot}].data_ptr()" + (
                    f" + {named(offset * dtype.itemsize)}" if offset else ""
                )
            case ScalarSpec(slot, kind):
                return f"{named(kind)}(slots[{slot}])"
            case TensorMap(spec):
                by_address: dict[int, Any] = {}
                known = f"{named(by_address)}.get(address := slots[{spec.tensor.slot}].data_ptr())"
                return f"{known} or {named(functools.partial(_encode, value, index, by_address))}(address)"
        if value is _STREAM:
            return f"{named(current_stream)}({index})"
        return "None" if value is None else named(value)

    arguments = "".join(f"{expression(value)}, " for _, value in typed)
    call = ", ".join([*map(expression, head), f"({arguments})" if nested else arguments])
    action = source.function("slots", f"{named(run)}({call})")
    vars(action)["compiled"] = compiled  # This keeps its module loaded.
    return action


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
def _encode(tensor_map: TensorMap, device: int, by_address: dict[int, Any], address: int) -> Any:
    spec = tensor_map.spec
    # Encoding needs a current context, which one of autograd's threads may not have yet.
    torch.cuda.set_device(device)
    encoded = _expander()(descriptor(spec, pointer(spec.tensor, address)), tensor_map.metadata)[0]
    by_address[address] = encoded
    _encoded_in_order.append((by_address, address))
    if len(_encoded_in_order) > _MOST_ENCODED:
        oldest_by_address, oldest = _encoded_in_order.popleft()
        oldest_by_address.pop(oldest, None)
    return encoded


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


# What the CUDA driver must be told to launch a compiled kernel, for launchers other than Triton's.

# Each needs a launch attribute, or parameters that only Triton's launcher can supply.
_SPECIAL = ("launch_pdl", "launch_cooperative_grid", "profile_scratch_size", "instrumentation_mode")
_MOST_ORDINARY_SHARED_MEMORY = 228 * 1024
_SMALL_TENSOR = 128 * 1024


@dataclass(frozen=True)
class LoadedKernel:
    name: str
    folder: str
    function: int
    warps: int
    shared_memory: int
    scratch: int
    """Bytes of global memory for each program."""


def plain_kernel(compiled: Any) -> LoadedKernel | None:
    """None unless a grid, a block and its parameters are all that the kernel needs."""
    metadata = compiled.metadata
    special = any(getattr(metadata, name, None) for name in _SPECIAL)
    if special or getattr(metadata, "num_ctas", 1) != 1 or metadata.shared > _MOST_ORDINARY_SHARED_MEMORY:
        return None
    files = getattr(compiled, "metadata_group", {}).values()
    return LoadedKernel(
        name=compiled.name,
        folder=next((str(Path(file).parent) for file in files), ""),
        function=compiled.function,
        warps=metadata.num_warps,
        shared_memory=metadata.shared,
        scratch=getattr(metadata, "global_scratch_size", 0),
    )


def map_layout(tensor_map: TensorMap) -> tuple[int, int, list[int], list[int], list[int], bool]:
    """The element type, swizzle, shape, strides and box, innermost first; and whether Triton would mend
    the map, as it does a small tensor's from 3.7.1 on."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    (shape, strides, _), metadata = tensor_map.spec.geometry, tensor_map.metadata
    size = metadata["elem_size"]
    last = sum((count - 1) * stride * size for count, stride in zip(shape, strides, strict=True))
    small = last % 2**64 + 1 < _SMALL_TENSOR
    return (
        TMA_DTYPE_DEVICE_TO_HOST[metadata["elem_type"]],
        metadata["swizzle"],
        list(reversed(shape)),
        [stride * size for stride in reversed(strides[:-1])],
        list(reversed(metadata["block_size"])),
        small and Version(triton.__version__).release >= (3, 7, 1),
    )
