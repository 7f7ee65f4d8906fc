# mypy: allow-untyped-defs, allow-incomplete-defs
"""Rotates pairs of features of q and k, each (batch, length, heads, dim), by their token's angles.

    (a, b) -> (a * cos_a - b * sin_a, b * cos_b + a * sin_b)

A pair is features (i, i + PAIRS), or (2i, 2i + 1) if INTERLEAVED. Features past the pairs are copied.
"""

import triton
import triton.language as tl


@triton.jit
def _normalised(x, scale, weight, col, inside, rounded: tl.constexpr):
    x = (x * scale).to(rounded).to(tl.float32)
    if weight is not None:
        x *= tl.load(weight + col, inside).to(tl.float32)
    return x


@triton.jit
def _rotate_heads(
    x, out, weight, rstd, eps, batch, length, tokens, live, heads, cos_a, sin_a, cos_b, sin_b,
    x_batch, x_token, x_head, x_col, out_batch, out_token, out_head, out_col,
    DIM: tl.constexpr, PAIRS: tl.constexpr, HEADS: tl.constexpr, REST: tl.constexpr,
    INTERLEAVED: tl.constexpr, GATHERED: tl.constexpr, ROUND_FIRST: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = cos_a.shape[0]
    BLOCK: tl.constexpr = cos_a.shape[2]
    # Adjacent pairs move together and part in registers. Ascend's compiler cannot part gathered ones.
    SPLIT: tl.constexpr = INTERLEAVED and (not GATHERED)
    PARTNER: tl.constexpr = 1 if INTERLEAVED else PAIRS
    rounded: tl.constexpr = x.dtype.element_ty if ROUND_FIRST else tl.float32
    head = tl.arange(0, HEADS).to(INDEX)[None, :, None]
    for first in range(0, heads, HEADS):
        # The loop moves the base alone, so each thread's offset from it is computed once.
        source = x + tl.cast(first, INDEX) * x_head + (batch * x_batch + tokens * x_token + head * x_head)
        target = (
            out
            + tl.cast(first, INDEX) * out_head
            + (batch * out_batch + tokens * out_token + head * out_head)
        )
        present = live & (head < heads - first)
        if SPLIT:
            col = tl.arange(0, 2 * BLOCK).to(INDEX)[None, None, :]
            inside = present & (col < 2 * PAIRS)
            both = tl.load(source + col * x_col, inside).to(tl.float32)
            a, b = tl.split(tl.reshape(both, (TOKENS, HEADS, BLOCK, 2)))
        else:
            col = tl.arange(0, BLOCK).to(INDEX)[None, None, :]
            inside = present & (col < PAIRS)
            if INTERLEAVED:
                col *= 2
            a = tl.load(source + col * x_col, inside).to(tl.float32)
            b = tl.load(source + (col + PARTNER) * x_col, inside).to(tl.float32)
        if REST > 0:
            rest = (2 * PAIRS + tl.arange(0, REST)).to(INDEX)[None, None, :]
            kept = tl.load(source + rest * x_col, present & (rest < DIM))
        if rstd is not None:
            pair = tl.arange(0, BLOCK)[None, None, :]
            squares = tl.sum(tl.where(present & (pair < PAIRS), a * a + b * b, 0.0), 2)
            if REST > 0:
                wide = tl.where(present & (rest < DIM), kept.to(tl.float32), 0.0)
                squares += tl.sum(wide * wide, 2)
            scale = tl.rsqrt(squares / DIM + eps)[:, :, None]
            tl.store(rstd + ((batch * length + tokens) * heads + first + head), scale, present)
            feature = pair * (2 if INTERLEAVED else 1)
            a = _normalised(a, scale, weight, feature, pair < PAIRS, rounded)
            b = _normalised(b, scale, weight, feature + PARTNER, pair < PAIRS, rounded)
            if REST > 0:
                kept = _normalised(wide, scale, weight, rest, rest < DIM, rounded)
        new_a = (a * cos_a - b * sin_a).to(out.dtype.element_ty)
        new_b = (b * cos_b + a * sin_b).to(out.dtype.element_ty)
        if SPLIT:
            tl.store(
                target + col * out_col, tl.reshape(tl.join(new_a, new_b), (TOKENS, HEADS, 2 * BLOCK)), inside
            )
        else:
            tl.store(target + col * out_col, new_a, inside)
            tl.store(target + (col + PARTNER) * out_col, new_b, inside)
        if REST > 0:
            tl.store(target + rest * out_col, kept.to(out.dtype.element_ty), present & (rest < DIM))


@triton.jit(do_not_specialize=["length", "table_rows", "first_program"])
def rope(
    q, k, q_out, k_out, cos, sin, positions, length, q_heads, k_heads, table_rows, first_program,
    q_weight, k_weight, q_rstd, k_rstd, eps,
    q_batch, q_token, q_head, q_col, q_out_batch, q_out_token, q_out_head, q_out_col,
    k_batch, k_token, k_head, k_col, k_out_batch, k_out_token, k_out_head, k_out_col,
    cos_batch, cos_token, cos_col, cos_member, sin_batch, sin_token, sin_col, sin_member,
    positions_batch, positions_token,
    DIM: tl.constexpr, PAIRS: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
    REST: tl.constexpr, INTERLEAVED: tl.constexpr, PER_MEMBER: tl.constexpr, TRANSPOSED: tl.constexpr,
    GATHERED: tl.constexpr, ROUND_FIRST: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns TOKENS tokens of one sequence, and reads their angles once for all heads of q and k.

    The tables hold one angle a pair, or PER_MEMBER one for each of the two. TRANSPOSED gives the gradient.
    Given `q_rstd` and `k_rstd` to fill, it first takes the RMSNorm of each head.
    """
    tiles = tl.cdiv(length, TOKENS)
    program = first_program + tl.program_id(0)
    batch = (program // tiles).to(INDEX)
    tokens = (program % tiles * TOKENS + tl.arange(0, TOKENS)).to(INDEX)[:, None, None]
    live = tokens < length

    rows = tokens
    known = live
    if positions is not None:
        positions += batch * positions_batch
        if TOKENS == 1:
            # As a scalar: Ascend's compiler cannot take an address from a loaded tensor of one element.
            wanted = tl.load(positions + (program % tiles).to(INDEX) * positions_token)
        else:
            wanted = tl.load(positions + tokens * positions_token, live, other=0)
        each = tl.broadcast_to(wanted, (TOKENS, 1, 1))
        in_table = (each >= 0) & (each < table_rows)
        tl.device_assert(in_table, "position_ids holds a position outside the cos and sin tables")
        rows = wanted.to(INDEX)
        known = live & in_table
    pair = tl.arange(0, BLOCK).to(INDEX)[None, None, :]
    known = known & (pair < PAIRS)
    cosines = cos + batch * cos_batch + rows * cos_token + pair * cos_col
    sines = sin + batch * sin_batch + rows * sin_token + pair * sin_col
    cos_a = tl.load(cosines, known).to(tl.float32)
    sin_a = tl.load(sines, known).to(tl.float32)
    cos_b = cos_a
    sin_b = sin_a
    if PER_MEMBER:
        cos_b = tl.load(cosines + cos_member, known).to(tl.float32)
        sin_b = tl.load(sines + sin_member, known).to(tl.float32)
    if TRANSPOSED:
        swapped = sin_a
        sin_a = -sin_b
        sin_b = -swapped

    _rotate_heads(
        q, q_out, q_weight, q_rstd, eps, batch, length, tokens, live, q_heads, cos_a, sin_a, cos_b, sin_b,
        q_batch, q_token, q_head, q_col, q_out_batch, q_out_token, q_out_head, q_out_col,
        DIM, PAIRS, HEADS, REST, INTERLEAVED, GATHERED, ROUND_FIRST, INDEX,
    )  # fmt: skip
    _rotate_heads(
        k, k_out, k_weight, k_rstd, eps, batch, length, tokens, live, k_heads, cos_a, sin_a, cos_b, sin_b,
        k_batch, k_token, k_head, k_col, k_out_batch, k_out_token, k_out_head, k_out_col,
        DIM, PAIRS, HEADS, REST, INTERLEAVED, GATHERED, ROUND_FIRST, INDEX,
    )  # fmt: skip
