# mypy: allow-untyped-defs, allow-incomplete-defs
"""The reduction template: out[row] = finish(combine over the row of prepare(x)).

Where one value is not state enough, an `aux` value travels with it: a position, a second extreme, a mean.
The hooks below make it a sum; `bind_hooks` replaces them.
"""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast, number


@triton.jit
def prepare(x, parameter, STATE: tl.constexpr):
    return cast(x, STATE)


@triton.jit
def combine(a, b):
    return a + b


@triton.jit
def finish(value, parameter):
    return value


@triton.jit
def accompany(x, position):
    """The aux of a single element."""
    return position


@triton.jit
def merge(value, aux, count, new, new_aux, new_count):
    """In place of `combine`, where there is an aux. The new elements come later in the row."""
    return value + new, aux + new_aux


@triton.jit
def collapse(value, aux, count, AXIS: tl.constexpr):
    """Merges all the lanes of a tile, since a portable `tl.reduce` takes only one value."""
    return tl.sum(value, AXIS), tl.sum(aux, AXIS)


@triton.jit
def program_share(first_program, rows, ROWS: tl.constexpr, INDEX: tl.constexpr):
    """The rows that this program owns, and which split of them."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    tiles = (rows + (ROWS - 1)) // ROWS
    return program % tiles * ROWS + tl.arange(0, ROWS), program // tiles


@triton.jit
def row_offsets(row, inner, outer_stride, inner_stride):
    """Rows are numbered across two dimensions, of which the second has `inner` elements, or along one."""
    if inner is None:
        offsets = row * outer_stride
    else:
        offsets = row // inner * outer_stride + row % inner * inner_stride
    return offsets


@triton.jit
def load_block(pointers, in_rows, inside, whole, RAGGED: tl.constexpr):
    """Triton widens a masked load only if the bound is a multiple of 16, so whole blocks do without it."""
    if RAGGED:
        if whole:
            tile = tl.load(pointers, in_rows, other=0)
        else:
            tile = tl.load(pointers, inside, other=0)
    else:
        tile = tl.load(pointers, inside, other=0)
    return tile


@triton.jit(do_not_specialize=["parameter", "steps", "span", "first_program"])
def reduce(
    x, x_aux, x_count, out, out_aux, out_count, parameter, rows, inner, length, steps, span, first_program,
    x_outer, x_inner, x_run, x_col,
    IDENTITY: tl.constexpr, AUX_IDENTITY: tl.constexpr, DTYPE: tl.constexpr, STATE: tl.constexpr,
    AUX: tl.constexpr, WEIGHTED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, AXIS: tl.constexpr,
    RAGGED: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A row is one or more runs of `length` elements, and takes `steps` blocks in all.

    A program folds `span` of those steps for ROWS rows, lane by lane, and then the lanes along AXIS of its
    tile. It stores to (splits, rows); a second launch reads that, aux and count too, if there are several.
    """
    own, split = program_share(first_program, rows, ROWS, INDEX)
    row = tl.expand_dims(own, AXIS)
    lane = tl.expand_dims(tl.arange(0, BLOCK), 1 - AXIS).to(INDEX)
    starts = row_offsets(row, inner, x_outer, x_inner)
    if parameter is not None:
        parameter = number(parameter, STATE)

    value = tl.full((row + lane).shape, IDENTITY, STATE)
    if AUX is not None:
        aux = tl.full(value.shape, AUX_IDENTITY, AUX)
        count = tl.zeros_like(value)
    block = split * span
    if x_run is not None:
        blocks = (length + (BLOCK - 1)) // BLOCK
        run = block // blocks
        block = block % blocks
    for _ in range(tl.minimum(span, steps - split * span)):
        position = block * BLOCK + lane
        inside = (row < rows) & (position < length)
        offsets = starts + position * x_col
        block += 1
        whole = block * BLOCK <= length
        if x_run is not None:
            offsets += run * x_run
            position += run * length
            run += (block == blocks).to(INDEX)
            block = tl.where(block == blocks, 0, block)
        element = cast(load_block(x + offsets, row < rows, inside, whole, RAGGED), DTYPE)
        new = tl.where(inside, prepare(element, parameter, STATE), tl.full((1, 1), IDENTITY, STATE))
        if AUX is None:
            value = combine(value, new)
        else:
            new_aux = accompany(element, position) if x_aux is None else tl.load(x_aux + offsets, inside)
            new_aux = tl.where(inside, cast(new_aux, AUX), tl.full((1, 1), AUX_IDENTITY, AUX))
            new_count = inside.to(STATE) if x_count is None else tl.load(x_count + offsets, inside, other=0)
            value, aux = merge(value, aux, count, new, new_aux, new_count)
            if WEIGHTED:
                count += new_count

    places = split * rows + own
    if AUX is None:
        result = tl.reduce(value, AXIS, combine)
    else:
        result, result_aux = collapse(value, aux, count, AXIS)
        if out_aux is not None:
            tl.store(out_aux + places, cast(result_aux, out_aux.dtype.element_ty), own < rows)
        if out_count is not None:
            tl.store(out_count + places, tl.sum(count, AXIS), own < rows)
    if out is not None:
        tl.store(out + places, cast(finish(result, parameter), out.dtype.element_ty), own < rows)
