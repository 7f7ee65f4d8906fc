"""Applies a `@triton.jit` function at each element of a shape: the engine of pointwise ops and gathers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from flag_gems.backends import Target
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.specs import Scalar, TensorSpec
from flag_gems.runtime.triton_adapter.source import kernel_from_source
from flag_gems.templates import tile_kernels
from flag_gems.templates.sizes import ceil_div, gather_cost, power_of_two, triton_dtype

# What a mapped function can be given for each element, besides a tensor's own value.


@dataclass(frozen=True)
class As:
    """A tensor's value or a number, converted to `dtype`; to `through` first, if that is given."""

    value: TensorSpec | Scalar
    dtype: torch.dtype
    through: torch.dtype | None = None


@dataclass(frozen=True)
class Compact:
    """A tensor's value, not broadcast to the tile, and 0 where it overhangs.

    Assert on these: an assertion on a whole tile gets a layout of its own, and loads its operands again.
    """

    tensor: TensorSpec


@dataclass(frozen=True)
class Position:
    """The sum of the element's index in each dimension times that dimension's step."""

    steps: tuple[int, ...]

    @classmethod
    def along(cls, dim: int, rank: int) -> "Position":
        return cls(tuple(int(other == dim) for other in range(rank)))


@dataclass(frozen=True)
class Addresses:
    """Pointers into `tensor`, for a function that loads or stores for itself: `start` plus a Position."""

    tensor: TensorSpec
    steps: tuple[int, ...]
    start: int = 0


@dataclass(frozen=True)
class Table:
    """One pointer to a tensor that every element consults, so that a thread reads each entry once."""

    tensor: TensorSpec


@dataclass(frozen=True)
class Inside:
    """False in the lanes that overhang the shape. A function that takes Addresses must mask with it."""


@dataclass(frozen=True)
class Constant:
    """A `tl.constexpr` argument: each value compiles another kernel."""

    value: Any


Operand = TensorSpec | As | Compact | Position | Addresses | Table | Inside | Constant | Scalar | None
"""A bare number is an ordinary kernel argument; a bare tensor's value keeps its dtype."""


# Orders and merges the dimensions of a map, and chooses the tile that one program owns.

Steps = tuple[int, ...]


@dataclass(frozen=True)
class Walk:
    """A shape, outermost dimension first, and how each operand moves along it."""

    shape: Steps
    steps: tuple[Steps, ...]

    def permuted(self, dims: Sequence[int]) -> "Walk":
        return Walk(
            tuple(self.shape[dim] for dim in dims),
            tuple(tuple(own[dim] for dim in dims) for own in self.steps),
        )


def shortest_walk(shape: Steps, steps: Sequence[Steps]) -> Walk:
    """In the memory order of the first operand, with the dimensions merged that all of them allow."""
    moving = [dim for dim, size in enumerate(shape) if size > 1]
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in steps]
    for dim in sorted(moving, key=lambda dim: -abs(steps[0][dim]) if steps[0][dim] else -math.inf):
        joins = sizes and all(
            kept[-1] == own[dim] * shape[dim] for kept, own in zip(merged, steps, strict=True)
        )
        sizes.append(shape[dim] * (sizes.pop() if joins else 1))
        for kept, own in zip(merged, steps, strict=True):
            kept[len(sizes) - 1 :] = [own[dim]]
    return Walk(tuple(sizes), tuple(map(tuple, merged))) if sizes else Walk((1,), ((1,),) * len(steps))


@dataclass(frozen=True)
class Tiling:
    """Columns run along the last dimension, and rows along the `row_dims` before it, as if they were one.

    The dimensions before those follow from the program's number.
    """

    walk: Walk
    cols: int
    rows: int = 1
    row_dims: int = 0
    transposing: bool = False
    """Whether some tensor is contiguous along the rows."""

    @property
    def row_count(self) -> int:
        return math.prod(self.walk.shape[-1 - self.row_dims : -1])

    @property
    def programs(self) -> int:
        outer = math.prod(self.walk.shape[: -1 - self.row_dims])
        return outer * ceil_div(self.row_count, self.rows) * ceil_div(self.walk.shape[-1], self.cols)


def choose_tiling(
    walk: Walk, accessed: Sequence[Steps], itemsizes: Sequence[int], cost: int, target: Target
) -> Tiling:
    """`accessed` holds the steps of the operands that touch memory."""
    gathered = [own for own in accessed if own[-1] not in (0, 1)]
    elements = max(_elements(itemsizes, bool(gathered), target) // cost, 1)
    *outer, width = walk.shape
    if target.sizes_tiles_per_call:
        cols = power_of_two(width, most=elements)
        return Tiling(walk, cols, power_of_two(math.prod(outer), most=elements // cols), len(outer))
    if not outer:
        return Tiling(walk, elements)

    across = next((own.index(1) for own in gathered if 1 in own), None)
    if across is not None:
        # A square tile is contiguous for both sides, and the compiler turns it over on chip.
        walk = walk.permuted([*(dim for dim in range(len(outer)) if dim != across), across, len(outer)])
        elements *= 1 if target.has_vector_buffer else 4
        cols = _snug(width, elements // power_of_two(outer[across], most=min(64, elements)))
        return Tiling(walk, cols, elements // cols, row_dims=1, transposing=True)
    # The index of a single row would be a tensor of one element.
    cols = _snug(width, elements if target.broadcasts_addresses else max(elements // 2, 1))
    rows = elements // cols
    # Rows of several dimensions cost a division each, so they are for when one leaves the tile too empty.
    return Tiling(walk, cols, rows, row_dims=1 if _wastes_little(outer[-1], rows) else len(outer))


def _elements(itemsizes: Sequence[int], gathered: bool, target: Target) -> int:
    if target.sizes_tiles_per_call:
        return target.max_block
    if target.has_vector_buffer:
        return target.max_block * 2 // max(4, *itemsizes) // (gather_cost(target) if gathered else 1)
    # Four warps, whose threads each move 16 bytes of the narrowest tensor, twice where registers allow.
    per_thread = 4 if gathered else max(16 // min(itemsizes), 32 // max(itemsizes))
    return min(4 * target.warp_size * per_thread, target.max_block)


def _wastes_little(size: int, block: int) -> bool:
    return ceil_div(size, block) * block * 4 <= size * 5


def _snug(width: int, most: int) -> int:
    cols = power_of_two(width, most=most)
    while cols > 32 and not _wastes_little(width, cols):
        cols //= 2
    return cols


# Writes the kernel for one map. For `y = f(x, bias)` on a matrix, with unit steps folded in, it is:
#
# def map_f(first_program, size0, size1, a0, a0_0, a1, a1_0, a2, ROWS, COLS, INDEX):
#     program = (first_program + tl.program_id(0)).to(INDEX)
#     ...
#     i1 = ...  # (1, COLS)
#     i0 = ...  # (ROWS, 1)
#     r0 = function(tl.load(a1 + (i0 * a1_0 + i1), inside), tl.broadcast_to(tl.load(a2 + i1, in_cols), ...))
#     tl.store(a0 + (i0 * a0_0 + i1), r0, inside)


class KernelText:
    """Gathers a kernel's arguments while it spells the expressions that use them."""

    def __init__(self, ctx: Context, tiling: Tiling) -> None:
        self.arguments: dict[str, Any] = {}
        self.unspecialised = ["first_program"]
        self._constants: dict[str, Any] = {"ROWS": tiling.rows, "COLS": tiling.cols}
        self._ctx, self._tiling = ctx, tiling
        self._last = len(tiling.walk.shape) - 1
        self._row_dims = range(self._last - tiling.row_dims, self._last)
        self._tile = "(ROWS, COLS)" if tiling.row_dims else "(COLS,)"

    def write(self, name: str, outputs: Sequence[TensorSpec], operands: Sequence[Operand], index: Any) -> str:
        self._constants["INDEX"] = index
        lines = list(self._indices())
        count = self._tiling.walk.shape[-1]
        # Triton widens a masked access only if the bound is a multiple of 16, so whole blocks go unmasked.
        if not self._last and count % 16 and self._ctx.target.has_threads:
            lines += ["if (program + 1) * COLS <= size0:", *_indented(self._body(outputs, operands, False))]
            lines += ["else:", *_indented(self._body(outputs, operands, True))]
        else:
            lines += self._body(outputs, operands, True)
        parameters = [
            "first_program",
            *self.arguments,
            *(f"{name}: tl.constexpr" for name in self._constants),
        ]
        self.arguments |= self._constants
        return "\n".join([f"def map_{name}({', '.join(parameters)}):", *_indented(lines), ""])

    def _indices(self) -> Iterator[str]:
        tiling, last = self._tiling, self._last
        width = self._size(last, specialised=True)
        yield "program = (first_program + tl.program_id(0)).to(INDEX)"
        if not last:
            yield "i0 = program * COLS + tl.arange(0, COLS)"
            yield f"in_cols = i0 < {width}"
            yield "inside = in_cols"
            return
        self.arguments["rows"] = tiling.row_count
        self.unspecialised += [] if tiling.transposing else ["rows"]
        yield f"blocks = ({width} + (COLS - 1)) // COLS"
        yield f"i{last} = program % blocks * COLS + tl.arange(0, COLS)[None, :]"
        yield "row_block = program // blocks"
        if outer := range(self._row_dims[0]):
            yield "row_blocks = (rows + (ROWS - 1)) // ROWS"
            yield "outer = row_block // row_blocks"
            yield "row_block = row_block % row_blocks"
            yield from self._unflattened("outer", outer)
        yield "row = row_block * ROWS + tl.arange(0, ROWS)[:, None]"
        yield "in_rows = row < rows"
        yield from self._unflattened("row", self._row_dims)
        yield f"in_cols = i{last} < {width}"
        yield "inside = in_rows & in_cols"

    def _unflattened(self, flat: str, dims: range) -> Iterator[str]:
        for dim in reversed(dims[1:]):
            yield f"i{dim} = {flat} % {self._size(dim)}"
            yield f"{flat} = {flat} // size{dim}"
        yield f"i{dims[0]} = {flat}"

    def _size(self, dim: int, specialised: bool = False) -> str:
        self.arguments[name := f"size{dim}"] = self._tiling.walk.shape[dim]
        self.unspecialised += [] if specialised else [name]
        return name

    def _body(self, outputs: Sequence[TensorSpec], operands: Sequence[Operand], masked: bool) -> list[str]:
        walks = iter(self._tiling.walk.steps)
        stores = []
        for place, out in enumerate(outputs):
            pointers = self._spread(self._pointers(f"out{place}", out, next(walks)))
            value = f"cast(r{place}, tl.{triton_dtype(out.dtype).codegen_name()})"
            stores.append(f"tl.store({pointers}, {value}, {'inside' if masked else None})")
        values = [
            self._operand(f"a{place}", operand, walks, masked) for place, operand in enumerate(operands)
        ]
        results = ", ".join(f"r{place}" for place in range(len(outputs)))
        return [f"{results}{' = ' if results else ''}function({', '.join(values)})", *stores]

    def _operand(self, name: str, operand: Operand, walks: Iterator[Steps], masked: bool) -> str:
        match operand:
            case TensorSpec(dtype=dtype):
                return self._operand(name, As(operand, dtype), walks, masked)
            case As(value, dtype, through):
                if isinstance(value, TensorSpec) and not value.on_host:
                    text = _cast(self._load(name, value, next(walks), masked), value.dtype)
                    steps = [through, dtype]
                else:
                    self.arguments[name] = self._ctx.number(value, through or dtype)
                    self.unspecialised.append(name)
                    text, steps = _cast(name, through or dtype, "number"), [through and dtype]
                for step in dict.fromkeys(filter(None, steps)):
                    text = _cast(text, step)
                return self._spread(text)
            case Compact(tensor):
                if tensor.on_host:
                    return self._operand(name, tensor, walks, masked)
                return _cast(self._load(name, tensor, next(walks), masked, zeroed=True), tensor.dtype)
            case Position():
                return self._spread(self._offsets(name, next(walks)) or "tl.cast(0, INDEX)")
            case Addresses(tensor, _, start):
                # Where pointers cannot be broadcast, a step that is 0 at run time serves.
                pointers = self._pointers(
                    name, tensor, next(walks), not self._ctx.target.broadcasts_addresses
                )
                if start:
                    self.arguments[f"{name}_start"] = start
                return self._spread(f"{pointers} + {name}_start" if start else pointers)
            case Inside():
                return "inside"
            case Table(tensor):
                self.arguments[name] = tensor
            case Constant(value):
                self._constants[name] = value
            case _:
                self.arguments[name] = operand
        return name

    def _spread(self, value: str) -> str:
        return f"tl.broadcast_to({value}, {self._tile})"

    def _offsets(self, name: str, steps: Steps, with_zeros: bool = False) -> str:
        terms = {dim: step for dim, step in enumerate(steps) if step or with_zeros}
        self.arguments |= {f"{name}_{dim}": step for dim, step in terms.items() if step != 1}
        return " + ".join(f"i{dim}" if step == 1 else f"i{dim} * {name}_{dim}" for dim, step in terms.items())

    def _pointers(self, name: str, tensor: TensorSpec, steps: Steps, with_zeros: bool = False) -> str:
        self.arguments[name] = tensor
        offsets = self._offsets(name, steps, with_zeros)
        return f"{name} + ({offsets})" if offsets else name

    def _load(self, name: str, tensor: TensorSpec, steps: Steps, masked: bool, zeroed: bool = False) -> str:
        """Only along the dimensions in which the tensor moves."""
        moves = any(steps[dim] for dim in self._row_dims), bool(steps[-1])
        mask = {(True, True): "inside", (True, False): "in_rows", (False, True): "in_cols"}.get(moves)
        guard = f"{mask}, other=0" if mask and zeroed else mask
        return f"tl.load({self._pointers(name, tensor, steps)}, {guard if masked else None})"


def _cast(value: str, dtype: torch.dtype, helper: str = "cast") -> str:
    return f"{helper}({value}, tl.{triton_dtype(dtype).codegen_name()})"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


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
        source,
        list(dict.fromkeys(text.unspecialised)),
        function=function,
        cast=tile_kernels.cast,
        number=tile_kernels.number,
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
    map_elements(ctx, tile_kernels.same, [destination], source)
    return destination


def fill(ctx: Context, destination: TensorSpec, value: Scalar) -> TensorSpec:
    map_elements(ctx, tile_kernels.same, [destination], As(value, destination.dtype))
    return destination


def zeros(ctx: Context, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    return fill(ctx, ctx.empty(shape, dtype), 0)


# Copies between memory layouts, for inputs whose strides a kernel cannot take.


def contiguous_copy(ctx: Context, x: TensorSpec) -> TensorSpec:
    return copy(ctx, x, ctx.empty(x.shape, x.dtype))


def contiguous(ctx: Context, x: TensorSpec) -> TensorSpec:
    return x if x.contiguous else contiguous_copy(ctx, x)


def as_matrix(ctx: Context, x: TensorSpec, split: int) -> TensorSpec:
    """Dimensions before `split` as rows and the rest as columns: a view if there is one, else a copy."""
    matrix = x.as_matrix(split) or contiguous_copy(ctx, x).as_matrix(split)
    if matrix is None:  # Only a tensor with no elements gets here.
        return x.view((0, 0), (0, 0))
    return matrix


def with_contiguous_rows(ctx: Context, x: TensorSpec) -> TensorSpec:
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else contiguous_copy(ctx, x)
