"""Turns a launch's specs into values that Triton accepts."""

from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.scalars import DoubleBits
from flag_gems.runtime.specs import DescriptorSpec, ScalarSpec, TensorSpec

# Values on which Triton does not specialise, so that one compilation serves whatever a call brings.
_UNREMARKABLE = {bool: True, int: 2**40 + 1, DoubleBits: 2**40 + 1, float: 0.5}


@dataclass(frozen=True, slots=True)
class Pointer:
    """All that Triton asks of a tensor."""

    address: int
    dtype: torch.dtype
    nbytes: int

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.nbytes


def pointer(tensor: TensorSpec, slot_address: int) -> Pointer:
    size = tensor.dtype.itemsize
    return Pointer(slot_address + tensor.offset * size, tensor.dtype, tensor.span * size)


def descriptor(spec: DescriptorSpec, base: Any) -> Any:
    # Not at the top: forks with no copy engine lack this module, and never get here.
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(base, list(spec.tensor.shape), list(spec.tensor.strides), list(spec.block))


def placeholders(launch: Launch) -> dict[str, Any]:
    """Arguments with the types and alignment of the real ones, for compiling."""

    def stand_in(value: Any) -> Any:
        match value:
            case TensorSpec():
                return pointer(value, value.address)
            case DescriptorSpec():
                return descriptor(value, stand_in(value.tensor))
            case ScalarSpec():
                return _UNREMARKABLE[value.kind]
        return value

    return {name: stand_in(value) for name, value in launch.arguments.items()}


def resolve(launch: Launch, slots: list[Any], view: Any) -> dict[str, Any]:
    """The arguments of one call; `view(spec, tensor)` makes what is passed for a tensor."""

    def actual(value: Any) -> Any:
        match value:
            case TensorSpec():
                return view(value, slots[value.slot])
            case DescriptorSpec():
                return descriptor(value, actual(value.tensor))
            case ScalarSpec():
                return value.kind(slots[value.slot])
        return value

    return {name: actual(value) for name, value in launch.arguments.items()}
