"""2:4 weights, which keep two of every four neighbours in a row."""

from collections.abc import Mapping

import torch
from torch import Tensor

from flag_gems.functional.inference import refused_gradient
from flag_gems.functional.library import LibraryOp
from flag_gems.functional.tracing import autocast
from flag_gems.ops.sparse import pair_planner

# The layout's version is in the keys, where every way of saving tensors keeps it and no device is read.
_VALUES, _POSITIONS = "values_v1", "positions_v1"
_TRAIN_DENSE = "train a dense weight under a mask"

_pack = LibraryOp(
    pair_planner.pack_2_4, "(Tensor weight) -> (Tensor, Tensor)", refused_gradient("pack_2_4", _TRAIN_DENSE)
)
_unpack = LibraryOp(
    pair_planner.unpack_2_4,
    "(Tensor values, Tensor positions) -> Tensor",
    refused_gradient("unpack_2_4", _TRAIN_DENSE),
)
_linear = LibraryOp(
    pair_planner.linear_2_4,
    "(Tensor x, Tensor values, Tensor positions, Tensor? bias) -> Tensor",
    refused_gradient("linear_2_4", _TRAIN_DENSE),
)


def prune_2_4(weight: Tensor) -> Tensor:
    """A copy with zeros for the two of smallest magnitude in each group of four."""
    return unpack_2_4(pack_2_4(weight))


def pack_2_4(weight: Tensor) -> dict[str, Tensor]:
    """What `prune_2_4` keeps of a weight of (outputs, inputs), as two tensors that may be saved."""
    if not weight.is_floating_point() or weight.itemsize < 2:
        raise TypeError(f"weight is {weight.dtype}; it must be a floating type of 16 bits or more")
    if weight.ndim != 2 or weight.shape[1] % 8:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be (outputs, a multiple of 8)")
    values, positions = _pack(weight)
    return {_VALUES: values, _POSITIONS: positions}


def unpack_2_4(packed: Mapping[str, Tensor]) -> Tensor:
    return _unpack(*_parts(packed))


def linear_2_4(x: Tensor, packed: Mapping[str, Tensor], bias: Tensor | None = None) -> Tensor:
    """`F.linear(x, unpack_2_4(packed), bias)`."""
    values, positions = _parts(packed)
    x, values, bias = autocast(x, values, bias)
    outputs, inputs = values.shape[0], 2 * values.shape[1]
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x has shape {tuple(x.shape)}; the weight takes {inputs} inputs")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; the weight has {outputs} outputs")
    for name, other in (("x", x), ("bias", bias)):
        if other is not None and other.dtype != values.dtype:
            raise TypeError(f"{name} is {other.dtype}; the weight is {values.dtype}")
    return _linear(x, values, positions, bias)


def _parts(packed: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    if not isinstance(packed, Mapping):
        raise TypeError(f"packed is a {type(packed).__name__}; it must be the dict that pack_2_4 returns")
    if _VALUES not in packed or _POSITIONS not in packed:
        raise ValueError(f"packed has the keys {list(packed)}; this release reads {_VALUES} and {_POSITIONS}")
    values, positions = packed[_VALUES], packed[_POSITIONS]
    if positions.dtype != torch.uint8:
        raise TypeError(f"{_POSITIONS} is {positions.dtype}; it must stay uint8")
    if positions.ndim != 2 or values.shape != (positions.shape[0], 4 * positions.shape[1]):
        raise ValueError(
            f"{_VALUES} has shape {tuple(values.shape)} and {_POSITIONS} {tuple(positions.shape)}; "
            "they must be (outputs, inputs / 2) and (outputs, inputs / 8)"
        )
    return values, positions
