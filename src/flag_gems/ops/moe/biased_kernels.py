# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gate between the experts' matmuls, where it adds a bias, clamps, or reads interleaved columns."""

import triton
import triton.language as tl

from flag_gems.ops.gate.kernels import clamped_gated, clamped_gated_backward, gated, gated_backward


@triton.jit
def _columns(col, width, LAYOUT: tl.constexpr):
    if LAYOUT == "halves":
        of_gate, of_up = col, width + col
    else:
        of_gate, of_up = 2 * col, 2 * col + 1
    return of_gate, of_up


@triton.jit
def _load_halves(rows, is_placed, first, width, ROWS: tl.constexpr, COLS: tl.constexpr, LAYOUT: tl.constexpr):
    """The gate's and the up projection's columns from `first` on. They lie in "halves", or else alternate."""
    if LAYOUT == "pairs":  # One wide load, split in registers.
        col = 2 * first + tl.arange(0, 2 * COLS)[None, :]
        pairs = tl.load(rows + col, is_placed & (col < 2 * width), other=0)
        gate, up = tl.split(tl.reshape(pairs, (ROWS, COLS, 2)))
    else:
        col = first + tl.arange(0, COLS)[None, :]
        of_gate, of_up = _columns(col, width, LAYOUT)
        gate = tl.load(rows + of_gate, is_placed & (col < width), other=0)
        up = tl.load(rows + of_up, is_placed & (col < width), other=0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _biased_halves(
    projected, bias, place, expert, first, width,
    ROWS: tl.constexpr, COLS: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    gate, up = _load_halves(projected + place * (2 * width), place >= 0, first, width, ROWS, COLS, LAYOUT)
    if bias is not None:
        biases = bias + expert * (2 * width)
        of_gate, of_up = _load_halves(biases, place >= 0, first, width, ROWS, COLS, LAYOUT)
        # Rounded, so that a value is on the same side of a bound as in PyTorch.
        gate = (gate + of_gate).to(projected.dtype.element_ty).to(tl.float32)
        up = (up + of_up).to(projected.dtype.element_ty).to(tl.float32)
    return gate, up


@triton.jit
def _gate(gate, up, slope, limit, ACTIVATION: tl.constexpr):
    if limit is None:
        hidden = gated(gate, up, ACTIVATION)
    else:
        hidden = clamped_gated(gate, up, slope, 1 / slope, limit, -limit, limit, 1.0, ACTIVATION)
    return hidden


@triton.jit(do_not_specialize=["slots", "first_program"])
def gate_biased_slots(
    hidden, projected, bias, places, ids, slots, width, slope, limit, first_program,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """hidden = gate(projected + bias[expert]), at each slot's place. A program owns ROWS slots."""
    slot = (first_program + tl.program_id(0)).to(INDEX) * ROWS + tl.arange(0, ROWS)
    place = tl.load(places + slot, slot < slots, other=-1).to(INDEX)[:, None]
    expert = tl.load(ids + slot, slot < slots, other=0).to(INDEX)[:, None]
    for first in range(0, width, COLS):
        col = first + tl.arange(0, COLS)[None, :]
        gate, up = _biased_halves(projected, bias, place, expert, first, width, ROWS, COLS, LAYOUT)
        opened = _gate(gate, up, slope, limit, ACTIVATION).to(hidden.dtype.element_ty)
        tl.store(hidden + (place * width + col), opened, (place >= 0) & (col < width))


@triton.jit(do_not_specialize=["slots", "first_program"])
def gate_biased_slots_backward(
    hidden, projected, bias, places, ids, weights, grad_projected, grad_weights, slots, width, slope, limit,
    first_program, ROWS: tl.constexpr, COLS: tl.constexpr, ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr, PASSES_AT_BOUND: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """From the gradient of each slot's hidden row, to those of its projections and its weight.

    A program owns ROWS slots. `hidden` holds that gradient, and then what met the second matrix.
    """
    slot = (first_program + tl.program_id(0)).to(INDEX) * ROWS + tl.arange(0, ROWS)
    place = tl.load(places + slot, slot < slots, other=-1).to(INDEX)[:, None]
    expert = tl.load(ids + slot, slot < slots, other=0).to(INDEX)[:, None]
    weight = tl.load(weights + slot, slot < slots).to(tl.float32)[:, None]
    rows, terms = grad_projected + place * (2 * width), tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, width, COLS):
        col = first + tl.arange(0, COLS)[None, :]
        inside, at = (place >= 0) & (col < width), hidden + (place * width + col)
        grad = tl.load(at, inside, other=0).to(tl.float32)
        gate, up = _biased_halves(projected, bias, place, expert, first, width, ROWS, COLS, LAYOUT)
        opened = _gate(gate, up, slope, limit, ACTIVATION)
        terms += grad * opened
        tl.store(at, (opened * weight).to(hidden.dtype.element_ty), inside)
        if limit is None:
            of_gate, of_up = gated_backward(grad * weight, gate, up, ACTIVATION)
        else:
            of_gate, of_up = clamped_gated_backward(
                grad * weight, gate, up, slope, 1 / slope, limit, -limit, limit, 1.0,
                PASSES_AT_BOUND, ACTIVATION,
            )  # fmt: skip
        of_gate, of_up = of_gate.to(hidden.dtype.element_ty), of_up.to(hidden.dtype.element_ty)
        if LAYOUT == "pairs":
            both = 2 * first + tl.arange(0, 2 * COLS)[None, :]
            pairs = tl.reshape(tl.join(of_gate, of_up), (ROWS, 2 * COLS))
            tl.store(rows + both, pairs, (place >= 0) & (both < 2 * width))
        else:
            gate_col, up_col = _columns(col, width, LAYOUT)
            tl.store(rows + gate_col, of_gate, inside)
            tl.store(rows + up_col, of_up, inside)
    tl.store(grad_weights + slot, tl.sum(terms, 1).to(grad_weights.dtype.element_ty), slot < slots)
