# mypy: allow-untyped-defs, allow-incomplete-defs
"""The reduction template: out[row] = finish(combine over the row of prepare(x)).

Where one value is not state enough, an `aux` value travels with it: a position, a second extreme, a mean.
The hooks below make it a sum; `bind_hooks` replaces them.
"""

import triton
import triton.language as tl

from flag_gems.runtime.math_library import libdevice
from flag_gems.templates.tile_kernels import cast, number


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


# What the reductions put in the template's hooks.


@triton.jit
def product(a, b):
    return a * b


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quotient(value, divisor):
    return value / divisor


@triton.jit
def is_nonzero(x, parameter, STATE: tl.constexpr):
    return (x != 0).to(STATE)


@triton.jit
def magnitude(x, parameter, STATE: tl.constexpr):
    return tl.abs(cast(x, STATE))


@triton.jit
def square(x, parameter, STATE: tl.constexpr):
    return cast(x, STATE) * cast(x, STATE)


@triton.jit
def square_root(value, parameter):
    return tl.sqrt(value) if value.dtype == tl.float64 else tl.sqrt_rn(value)


@triton.jit
def power(x, order, STATE: tl.constexpr):
    return libdevice.pow(tl.abs(cast(x, STATE)), tl.broadcast_to(order, x.shape))


@triton.jit
def root(value, order):
    return libdevice.pow(value, tl.broadcast_to(1 / order, value.shape))


@triton.jit
def reversed_order(value, parameter):
    """Its own inverse. Negation would overflow at the least integer."""
    return value * -1 if value.dtype.is_floating() else ~value


@triton.jit
def in_reversed_order(x, parameter, STATE: tl.constexpr):
    return reversed_order(cast(x, STATE), parameter)


@triton.jit
def keep_first_largest(value, position, count, new, new_position, new_count):
    """NaN beats every number. A row of nothing but the identity keeps its first position, 0."""
    wins = (new > value) | ((new != new) & (value == value))
    return tl.where(wins, new, value), tl.where(wins, new_position, position)


@triton.jit
def first_largest(value, position, count, AXIS: tl.constexpr):
    best = tl.reduce(value, AXIS, larger)
    ties = (value == tl.expand_dims(best, AXIS)) | (value != value)
    NOWHERE: tl.constexpr = 2**63 - 1 if position.dtype == tl.int64 else 2**31 - 1
    return best, tl.min(tl.where(ties, position, NOWHERE), AXIS)


@triton.jit
def itself(x, position):
    return x


@triton.jit
def widen_range(least, most, count, new_least, new_most, new_count):
    return smaller(least, new_least), larger(most, new_most)


@triton.jit
def whole_range(least, most, count, AXIS: tl.constexpr):
    return tl.reduce(least, AXIS, smaller), tl.reduce(most, AXIS, larger)


@triton.jit
def no_spread(x, parameter, STATE: tl.constexpr):
    """A single element's squared distance from its own mean: 0, or NaN if it is not finite."""
    return cast(x, STATE) * 0


@triton.jit
def pool_moments(spread, mean, count, new_spread, new_mean, new_count):
    """Chan's update of a mean and of the sum of squared distances from it."""
    shift = (new_mean - mean) * (new_count / tl.maximum(count + new_count, 1))
    return spread + new_spread + shift * count * (new_mean - mean), mean + shift


@triton.jit
def pooled_moments(spread, mean, count, AXIS: tl.constexpr):
    share = count / tl.expand_dims(tl.maximum(tl.sum(count, AXIS), 1), AXIS)
    centre = tl.sum(share * mean, AXIS)
    # The second sum takes out the rounding of the first, so that a constant row has no spread.
    centre += tl.sum(share * (mean - tl.expand_dims(centre, AXIS)), AXIS)
    distance = mean - tl.expand_dims(centre, AXIS)
    return tl.sum(spread + count * distance * distance, AXIS), centre
