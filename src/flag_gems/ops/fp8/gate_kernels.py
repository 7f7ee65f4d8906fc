# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gate and its gradient over whole rows, written in FP8 with a scale for each row.

A program owns ROWS rows. A row wider than BLOCK is LOOPED over twice, first for its scales.
`saved` and `grads` have the gate's half of each row and then the up projection's, under one scale.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.ops.gate.kernels import clamped_gated, clamped_gated_backward, gated, gated_backward
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.fp8_kernels import magnitude_bits, store_scales
from flag_gems.templates.row_kernels import columns


class Clamp(NamedTuple):
    """As `clamped_gated` takes them. All are None for a plain gate."""

    slope: Any = None
    gate_max: Any = None
    up_min: Any = None
    up_max: Any = None
    shift: Any = None


@jit_with_groups
def _gated(gate, up, clamp: Clamp, ACTIVATION: tl.constexpr):
    if clamp.slope is None:
        product = gated(gate, up, ACTIVATION)
    else:
        product = clamped_gated(
            gate, up, clamp.slope, 1 / clamp.slope, clamp.gate_max, clamp.up_min, clamp.up_max, clamp.shift,
            ACTIVATION,
        )  # fmt: skip
    return product


@triton.jit
def _largest(tile):
    return tl.max(magnitude_bits(tile), 1)


@triton.jit
def _largest_of_two(first, second):
    return tl.max(tl.maximum(magnitude_bits(first), magnitude_bits(second)), 1)


@triton.jit
def _store_scaled(pointers, tile, inverse, inside):
    tl.store(pointers, (tile.to(tl.float32) * inverse).to(pointers.dtype.element_ty), inside)


@jit_with_groups
def _forward_tiles(gate, up, col, inside, gate_col, up_col, clamp: Clamp, ACTIVATION: tl.constexpr):
    """Rounded as they would be stored, so that what overflows float16 does so here too."""
    gates = tl.load(gate + col * gate_col, inside, other=0)
    ups = tl.load(up + col * up_col, inside, other=0)
    return gates, ups, _gated(gates.to(tl.float32), ups.to(tl.float32), clamp, ACTIVATION).to(gates.dtype)


@jit_with_groups(do_not_specialize=["rows", "first_program"])
def fp8_gated(
    gate, up, product, fp8, fp8_scales, saved, saved_scales, clamp: Clamp, rows, width, first_program,
    gate_row, gate_col, up_row, up_col,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LOOPED: tl.constexpr, ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """fp8 = activation(gate) * up. `product` may receive that unquantised, and `saved` the two inputs."""
    own = (first_program + tl.program_id(0)).to(INDEX) * ROWS + tl.arange(0, ROWS)
    row, is_live = own[:, None], own < rows
    gate += row * gate_row
    up += row * up_row
    if LOOPED:
        of_product, of_saved = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
        for first in range(0, width, BLOCK):
            col = columns(first, BLOCK, INDEX)
            inside = is_live[:, None] & (col < width)
            gates, ups, tile = _forward_tiles(gate, up, col, inside, gate_col, up_col, clamp, ACTIVATION)
            of_product = tl.maximum(of_product, _largest(tile))
            of_saved = tl.maximum(of_saved, _largest_of_two(gates, ups))
        inverse = store_scales(fp8_scales + own, of_product, is_live)
        if saved is not None:
            saved_inverse = store_scales(saved_scales + own, of_saved, is_live)
    for first in range(0, width if LOOPED else 1, BLOCK):
        col = columns(first, BLOCK, INDEX)
        inside, at = is_live[:, None] & (col < width), row * width + col
        gates, ups, tile = _forward_tiles(gate, up, col, inside, gate_col, up_col, clamp, ACTIVATION)
        if product is not None:
            tl.store(product + at, tile, inside)
        if not LOOPED:
            inverse = store_scales(fp8_scales + own, _largest(tile), is_live)
        _store_scaled(fp8 + at, tile, inverse, inside)
        if saved is not None:
            if not LOOPED:
                saved_inverse = store_scales(saved_scales + own, _largest_of_two(gates, ups), is_live)
            _store_scaled(saved + (at + row * width), gates, saved_inverse, inside)
            _store_scaled(saved + (at + row * width + width), ups, saved_inverse, inside)


@jit_with_groups
def _backward_tiles(
    grad, saved, scale, weight, row, col, inside, width, clamp: Clamp,
    PASSES_AT_BOUND: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """The product and the two gradients, each times `weight`; and the terms of that weight's gradient."""
    upstream = tl.load(grad + (row * width + col), inside, other=0).to(tl.float32)
    gate = tl.load(saved + (row * (2 * width) + col), inside, other=0.0).to(tl.float32) * scale
    up = tl.load(saved + (row * (2 * width) + width + col), inside, other=0.0).to(tl.float32) * scale
    product = _gated(gate, up, clamp, ACTIVATION)
    terms = upstream * product
    if weight is not None:
        upstream *= weight
        product *= weight
    if clamp.slope is None:
        of_gate, of_up = gated_backward(upstream, gate, up, ACTIVATION)
    else:
        of_gate, of_up = clamped_gated_backward(
            upstream, gate, up, clamp.slope, 1 / clamp.slope, clamp.gate_max, clamp.up_min, clamp.up_max,
            clamp.shift, PASSES_AT_BOUND, ACTIVATION,
        )  # fmt: skip
    DTYPE: tl.constexpr = grad.dtype.element_ty
    return product.to(DTYPE), of_gate.to(DTYPE), of_up.to(DTYPE), terms


@jit_with_groups(do_not_specialize=["rows", "first_program"])
def fp8_gated_backward(
    grad, saved, saved_scales, grad_gate, grad_up, grads, grads_scales, product, fp8, fp8_scales,
    places, weights, grad_weights, clamp: Clamp, rows, width, halves_row, first_program,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LOOPED: tl.constexpr, INTERLEAVED: tl.constexpr,
    PASSES_AT_BOUND: tl.constexpr, ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The gradients of the gate and of `up`, and the product again, each unquantised, in FP8, or both.

    For experts a program owns slots, whose rows lie at their `places` and count by their `weights`. Their
    `grads` may be INTERLEAVED.
    """
    slot = (first_program + tl.program_id(0)).to(INDEX) * ROWS + tl.arange(0, ROWS)
    own, is_live, weight = slot, slot < rows, None
    if places is not None:
        own = tl.load(places + slot, slot < rows, other=-1).to(INDEX)
        is_live = own >= 0
        weight = tl.load(weights + slot, is_live, other=0).to(tl.float32)[:, None]
    row, scale = own[:, None], tl.load(saved_scales + own, is_live, other=0)[:, None]
    if LOOPED:
        of_product, of_grads = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
        for first in range(0, width, BLOCK):
            col = columns(first, BLOCK, INDEX)
            inside = is_live[:, None] & (col < width)
            tile, of_gate, of_up, terms = _backward_tiles(
                grad, saved, scale, weight, row, col, inside, width, clamp, PASSES_AT_BOUND, ACTIVATION
            )
            of_product = tl.maximum(of_product, _largest(tile))
            of_grads = tl.maximum(of_grads, _largest_of_two(of_gate, of_up))
        if fp8 is not None:
            inverse = store_scales(fp8_scales + own, of_product, is_live)
        if grads is not None:
            grads_inverse = store_scales(grads_scales + own, of_grads, is_live)
    total = tl.zeros((ROWS,), tl.float32)
    for first in range(0, width if LOOPED else 1, BLOCK):
        col = columns(first, BLOCK, INDEX)
        inside, at = is_live[:, None] & (col < width), row * width + col
        tile, of_gate, of_up, terms = _backward_tiles(
            grad, saved, scale, weight, row, col, inside, width, clamp, PASSES_AT_BOUND, ACTIVATION
        )
        total += tl.sum(terms, 1)
        if product is not None:
            tl.store(product + at, tile, inside)
        if fp8 is not None:
            if not LOOPED:
                inverse = store_scales(fp8_scales + own, _largest(tile), is_live)
            _store_scaled(fp8 + at, tile, inverse, inside)
        if grad_gate is not None:
            tl.store(grad_gate + (row * halves_row + col), of_gate, inside)
            tl.store(grad_up + (row * halves_row + col), of_up, inside)
        if grads is not None:
            if not LOOPED:
                grads_inverse = store_scales(grads_scales + own, _largest_of_two(of_gate, of_up), is_live)
            if INTERLEAVED:
                both = columns(2 * first, 2 * BLOCK, INDEX)
                pairs = tl.reshape(tl.join(of_gate, of_up), (ROWS, 2 * BLOCK))
                is_pair = is_live[:, None] & (both < 2 * width)
                _store_scaled(grads + (row * (2 * width) + both), pairs, grads_inverse, is_pair)
            else:
                _store_scaled(grads + (at + row * width), of_gate, grads_inverse, inside)
                _store_scaled(grads + (at + row * width + width), of_up, grads_inverse, inside)
    if grad_weights is not None:
        tl.store(grad_weights + slot, total.to(grad_weights.dtype.element_ty), slot < rows)
