"""2:4 weights, which keep two of every four neighbours in a row."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.sparse import kernels, workloads
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import declare, no_gradient
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import autocast
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import Epilogue, Variation, multiply
from flag_gems.templates.gemm_tiles import FEW_ROWS
from flag_gems.templates.mapping import as_matrix, contiguous, map_elements, with_contiguous_rows
from flag_gems.templates.sizes import FLOATS, ceil_div, gather_cost, power_of_two

# The sparse matmuls in dense PyTorch ops, which every device and dtype has.


def pack_2_4_reference(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.unflatten(1, (weight.shape[1] // 4, 4))
    magnitudes = groups.abs().nan_to_num(torch.inf, torch.inf)
    kept = magnitudes.sort(dim=2, descending=True, stable=True).indices[..., :2].sort().values
    codes = kept[..., 0] + 4 * kept[..., 1]
    return groups.gather(2, kept).flatten(1), (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def unpack_2_4_reference(values: Tensor, positions: Tensor) -> Tensor:
    rows, groups = values.shape[0], values.shape[1] // 2
    kept = torch.stack([positions >> shift & 3 for shift in (0, 2, 4, 6)], 2).view(rows, groups, 2).long()
    return values.new_zeros(rows, groups, 4).scatter(2, kept, values.unflatten(1, (groups, 2))).flatten(1)


def linear_2_4_reference(x: Tensor, values: Tensor, positions: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, unpack_2_4_reference(values, positions), bias)


# Packs 2:4 weights, unpacks them, and multiplies by them.


_TRAIN_DENSE = "train a dense weight under a mask"


@declare(
    "pack_2_4",
    reference=pack_2_4_reference,
    cases=workloads.pack_2_4,
    gradient=no_gradient("pack_2_4", _TRAIN_DENSE),
)
def pack_2_4_op(ctx: Context, weight: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    ctx.require_dtypes(FLOATS, weight)
    require(weight.ndim == 2 and weight.shape[1] % 8 == 0, "the rows are not a multiple of 8 long")
    rows, cols = weight.shape
    values, positions = ctx.empty((rows, cols // 2), weight.dtype), ctx.empty((rows, cols // 8), torch.uint8)
    outputs = [*_interleaved(values, 4), positions]
    map_elements(ctx, kernels.pack_eight, outputs, *_interleaved(weight, 8), cost=4)
    return values, positions


@declare(
    "unpack_2_4",
    reference=unpack_2_4_reference,
    cases=workloads.unpack_2_4,
    gradient=no_gradient("unpack_2_4", _TRAIN_DENSE),
)
def unpack_2_4_op(ctx: Context, values: TensorSpec, positions: TensorSpec) -> TensorSpec:
    return _unpack(ctx, *_packed(ctx, values, positions))


@declare(
    "linear_2_4",
    reference=linear_2_4_reference,
    cases=workloads.linear_2_4,
    gradient=no_gradient("linear_2_4", _TRAIN_DENSE),
)
def linear_2_4_op(
    ctx: Context, x: TensorSpec, values: TensorSpec, positions: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    values, positions = _packed(ctx, values, positions)
    n, k = values.shape[0], 2 * values.shape[1]
    require(all(other is None or other.dtype == x.dtype for other in (values, bias)), "dtypes differ")
    require(x.shape[-1:] == (k,) and (bias is None or bias.shape == (n,)), "shapes do not multiply")
    require(k, "the weight has no columns")
    out = ctx.empty((*x.shape[:-1], n), x.dtype)
    if not out.numel:
        return out

    a = with_contiguous_rows(ctx, as_matrix(ctx, x, x.ndim - 1)).unsqueeze(0)
    c = out.view((1, a.shape[1], n), (0, n, 1))
    epilogue = (
        Epilogue() if bias is None else Epilogue(gemm_kernels.scale_and_add, extra=bias.expand(c.shape))
    )
    # Past a few rows, each tile of them would unpack the weight again. A vector buffer cannot feed a matmul.
    if a.shape[1] > FEW_ROWS or ctx.target.has_vector_buffer:
        multiply(ctx, a, _unpack(ctx, values, positions).transpose(0, 1).unsqueeze(0), c, epilogue)
    else:
        # The step loads the weight for itself. A row of a, repeated, gives the template b's shape and layout.
        stand_in = a.view((1, k, n), (0, 1, 0))
        arguments = values, positions, k // 2, k // 8
        variation = Variation("2:4", {"add_step": kernels.add_unpacked_step}, arguments)
        multiply(ctx, a, stand_in, c, epilogue, variation)
    return out


def _interleaved(x: TensorSpec, ways: int) -> list[TensorSpec]:
    """`x[:, first::ways]` for each `first`."""
    (rows, cols), (down, across) = x.shape, x.strides
    return [x.view((rows, cols // ways), (down, across * ways), first * across) for first in range(ways)]


def _packed(ctx: Context, values: TensorSpec, positions: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    ctx.require_dtypes(FLOATS, values)
    require(positions.ndim == 2 and positions.dtype == torch.uint8, "the positions are not a matrix of uint8")
    require(values.shape == (positions.shape[0], 4 * positions.shape[1]), "values and positions do not match")
    require(2 * max(values.shape) < INT32_LIMIT, "a dimension is too long")
    return contiguous(ctx, values), contiguous(ctx, positions)


def _unpack(ctx: Context, values: TensorSpec, positions: TensorSpec) -> TensorSpec:
    rows, cols = values.shape[0], 2 * values.shape[1]
    out = ctx.empty((rows, cols), values.dtype)
    elements = power_of_two(ctx.target.max_block // 4 // gather_cost(ctx.target))
    block_cols = power_of_two(cols, 16, min(elements, 512))
    block_rows = power_of_two(rows, most=elements // block_cols)
    ctx.launch(
        kernels.unpack,
        ceil_div(rows, block_rows) * ceil_div(cols, block_cols),
        values=values,
        positions=positions,
        out=out,
        rows=rows,
        cols=cols,
        values_row=cols // 2,
        positions_row=cols // 8,
        ROWS=block_rows,
        COLS=block_cols,
        INDEX=ctx.index_type(out),
    )
    return out


# The layout's version is in the keys, where every way of saving tensors keeps it and no device is read.
_VALUES, _POSITIONS = "values_v1", "positions_v1"


@pack_2_4_op.public
def prune_2_4(weight: Tensor) -> Tensor:
    """A copy with zeros for the two of smallest magnitude in each group of four."""
    return unpack_2_4(pack_2_4(weight))


@pack_2_4_op.public
def pack_2_4(weight: Tensor) -> dict[str, Tensor]:
    """What `prune_2_4` keeps of a weight of (outputs, inputs), as two tensors that may be saved."""
    if not weight.is_floating_point() or weight.itemsize < 2:
        raise TypeError(f"weight is {weight.dtype}; it must be a floating type of 16 bits or more")
    if weight.ndim != 2 or weight.shape[1] % 8:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be (outputs, a multiple of 8)")
    values, positions = pack_2_4_op(weight)
    return {_VALUES: values, _POSITIONS: positions}


@unpack_2_4_op.public
def unpack_2_4(packed: Mapping[str, Tensor]) -> Tensor:
    return unpack_2_4_op(*_parts(packed))


@linear_2_4_op.public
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
    return linear_2_4_op(x, values, positions, bias)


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
