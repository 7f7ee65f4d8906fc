import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from flag_gems.ops.mapping import kernels
from flag_gems.ops.mapping.operands import Addresses, As, Compact, Operand, Position
from flag_gems.ops.mapping.source import KernelText
from flag_gems.ops.mapping.tiles import Steps, choose_tiling, shortest_walk
from flag_gems.ops.tile.kernels import cast, number
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.generated import kernel_from_source


def map_elements(
    ctx: Context,
    function: Any,
    outputs: Sequence[TensorSpec],
    *operands: Operand,
    shape: Sequence[int] | None = None,
    cost: int = 1,
    checks_indices: bool = False,
) -> None:
    """Stores `function(*operands)` in `outputs`, which share a shape that the tensors broadcast to.

    The function works on tiles of one or two dimensions, and each result is cast to its output's dtype. One
    that stores for itself has no outputs and names a `shape`. `cost`, a power of two, shrinks the tile for a
    function that needs many registers.
    """
    shape = tuple(outputs[0].shape if shape is None else shape)
    if not math.prod(shape):
        return
    walkers = [walker for operand in (*outputs, *operands) if (walker := _walker(operand, shape))]
    walk = shortest_walk(shape, [steps for _, steps in walkers])
    tensors = [tensor for tensor, _ in walkers if tensor]
    accessed = [steps for (tensor, _), steps in zip(walkers, walk.steps, strict=True) if tensor]
    itemsizes = [tensor.dtype.itemsize for tensor, steps in zip(tensors, accessed, strict=True) if steps[-1]]
    tiling = choose_tiling(walk, accessed, itemsizes or [4], cost, ctx.target)

    reach = max(
        sum(abs(step) * size for step, size in zip(own, walk.shape, strict=True)) for own in walk.steps
    )
    index = tl.int64 if max(reach, math.prod(shape)) >= INT32_LIMIT else ctx.index_type(*tensors)
    text = KernelText(ctx, tiling)
    source = text.write(function.fn.__name__.lstrip("_"), outputs, operands, index)
    kernel = kernel_from_source(
        source, list(dict.fromkeys(text.unspecialised)), function=function, cast=cast, number=number
    )
    ctx.launch(kernel, tiling.programs, checks_indices=checks_indices, **text.arguments)


def _walker(operand: Operand, shape: Steps) -> tuple[TensorSpec | None, Steps] | None:
    match operand:
        case TensorSpec(on_host=False):
            return operand, operand.expand(shape).strides
        case As(value) | Compact(value):
            return _walker(value, shape)
        case Position(steps):
            return None, steps
        case Addresses(tensor, steps):
            return tensor, steps
    return None


def copy(ctx: Context, source: TensorSpec, destination: TensorSpec) -> TensorSpec:
    """Broadcasts and casts."""
    map_elements(ctx, kernels.same, [destination], source)
    return destination


def fill(ctx: Context, destination: TensorSpec, value: Scalar) -> TensorSpec:
    map_elements(ctx, kernels.same, [destination], As(value, destination.dtype))
    return destination


def zeros(ctx: Context, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    return fill(ctx, ctx.empty(shape, dtype), 0)
