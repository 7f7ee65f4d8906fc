"""q and k are (batch, length, heads, dim), or (batch, heads, length, dim) if `heads_first`.

cos and sin are either tables of (positions, pairs), read at `positions` or else at each token's index; or
(batch or 1, length, 2 * pairs), with an angle for each feature, as transformers passes them; or
(batch or 1, length, pairs, 1 or 2), with an angle for each pair or for each of its members.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from flag_gems.ops.rope import cases, kernels, reference, tiles
from flag_gems.ops.tile.sizes import FLOATS, ceil_div, power_of_two
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import ScalarSpec, TensorSpec

_NO_NORM = dict.fromkeys(["q_weight", "k_weight", "q_rstd", "k_rstd", "eps"]) | {"ROUND_FIRST": False}


def _out_of_place(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    positions: TensorSpec | None,
    interleaved: bool,
    heads_first: bool,
    dtype: torch.dtype,
    *,
    transposed: bool,
    norm: Mapping[str, Any] = _NO_NORM,
) -> tuple[TensorSpec, TensorSpec]:
    require(q.ndim == k.ndim == 4, "q and k must have 4 dimensions")
    q_out, k_out = (ctx.empty(x.shape, dtype, x.order) for x in (q, k))
    operands = {"q": q, "k": k, "q_out": q_out, "k_out": k_out}
    if heads_first:
        operands = {name: x.transpose(1, 2) for name, x in operands.items()}
    _rotate(ctx, operands, cos, sin, positions, interleaved, transposed, norm)
    return q_out, k_out


rope = declare("rope", aliases=("apply_rotary_pos_emb",), reference=reference.rope, cases=cases.rope)(
    functools.partial(_out_of_place, transposed=False)
)
rope_backward = declare("rope_backward", reference=reference.rope_backward, cases=cases.rope)(
    functools.partial(_out_of_place, transposed=True)
)


@declare("norm_rope", runtime_scalars=("eps",), reference=reference.norm_rope, cases=cases.norm_rope)
def norm_rope(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    q_weight: TensorSpec | None,
    k_weight: TensorSpec | None,
    cos: TensorSpec,
    sin: TensorSpec,
    eps: ScalarSpec,
    round_first: bool,
    interleaved: bool,
    dtype: torch.dtype,
) -> tuple[TensorSpec, ...]:
    """RoPE of each head's RMSNorm, for q and k of (batch, length, heads, dim). And each head's rstd."""
    ctx.require_dtypes(FLOATS, q_weight, k_weight)
    for weight in filter(None, (q_weight, k_weight)):
        require((weight.shape, weight.strides) == (q.shape[-1:], (1,)), "a weight is not one contiguous head")
    q_rstd, k_rstd = (ctx.empty((math.prod(x.shape[:-1]),), torch.float32) for x in (q, k))
    norm = {"q_weight": q_weight, "k_weight": k_weight, "q_rstd": q_rstd, "k_rstd": k_rstd}
    options = {"eps": ctx.scalar(eps), "ROUND_FIRST": round_first}
    rotated = _out_of_place(
        ctx, q, k, cos, sin, None, interleaved, False, dtype, transposed=False, norm=norm | options
    )
    return *rotated, q_rstd, k_rstd


@declare("rope_", writes=("q", "k"), reference=reference.rope_, cases=cases.rope_)
def rope_(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    positions: TensorSpec | None,
    interleaved: bool,
) -> tuple[TensorSpec, TensorSpec]:
    require(q.ndim == k.ndim == 4, "q and k must have 4 dimensions")
    ctx.require_writable(q, k, cos, sin, positions)
    ctx.require_writable(k, cos, sin, positions)
    _rotate(ctx, {"q": q, "k": k, "q_out": q, "k_out": k}, cos, sin, positions, interleaved, transposed=False)
    return q, k


def _by_members(table: TensorSpec) -> TensorSpec:
    (*tokens, features), (*strides, step) = table.shape, table.strides
    return replace(table, shape=(*tokens, features // 2, 2), strides=(*strides, step, features // 2 * step))


def _rotate(
    ctx: Context,
    operands: dict[str, TensorSpec],
    cos: TensorSpec,
    sin: TensorSpec,
    positions: TensorSpec | None,
    interleaved: bool,
    transposed: bool,
    norm: Mapping[str, Any] = _NO_NORM,
) -> None:
    q, k = operands["q"], operands["k"]
    batch, length, q_heads, dim = q.shape
    ctx.require_dtypes(FLOATS, cos, sin, *operands.values())
    require((*k.shape[:2], k.shape[3]) == (batch, length, dim), "q and k differ in more than their heads")
    require(
        cos.shape == sin.shape and cos.ndim in (2, 3, 4), "cos and sin must be alike, of 2 to 4 dimensions"
    )
    per_token = cos.ndim > 2
    if cos.ndim == 3:
        require(not interleaved and cos.shape[2] % 2 == 0, "an angle for each feature takes halves")
        cos, sin = map(_by_members, (cos, sin))
    pairs = cos.shape[2] if per_token else cos.shape[1]
    require(0 < 2 * pairs <= dim <= ctx.target.max_block // 2, "cos and sin do not match the head size")
    if per_token:
        require(positions is None, "per-token angles take no positions")
        require(cos.broadcasts_to((batch, length, pairs, 2)), "cos and sin do not match the tokens")
    elif positions is None:
        require(cos.shape[0] >= length, "the sequence is longer than the tables")
    else:
        ctx.require_dtypes((torch.int32, torch.int64), positions)
        require(positions.broadcasts_to((batch, length)), "position_ids do not match the tokens")

    heads = min(q_heads, k.shape[2] or q_heads)
    gathered = any(
        x.strides[-1] != 1 and x.numel for x in (*[cos, sin] * (not per_token), *operands.values())
    )
    default = tiles.default_variant(length, heads, pairs, gathered, ctx.target)
    shape_class = f"{q.dtype.itemsize * 8}bit tokens{power_of_two(batch * length)} heads{heads} pairs{pairs}"
    variant = ctx.choose(shape_class + " gathered" * gathered, default, lambda: tiles.candidates(default))

    arguments: dict[str, Any] = strided(
        "positions", positions and positions.expand((batch, length)), "batch", "token"
    )
    for name, x in operands.items():
        arguments |= strided(name, x, "batch", "token", "head", "col")
    for name, table in (("cos", cos), ("sin", sin)):
        if per_token:
            table = table.expand((batch, length, pairs, 2))
        else:
            table = replace(table, shape=(1, *table.shape, 2), strides=(0, *table.strides, 0))
        arguments |= strided(name, table, "batch", "token", "col", "member")
    copies_rest = 2 * pairs < dim and operands["q_out"] is not q
    ctx.launch(
        kernels.rope,
        batch * ceil_div(length, variant.tokens),
        warps=variant.warps,
        checks_indices=positions is not None,
        **arguments,
        **norm,
        length=length,
        q_heads=q_heads,
        k_heads=k.shape[2],
        table_rows=cos.shape[0],
        DIM=dim,
        PAIRS=pairs,
        TOKENS=variant.tokens,
        HEADS=variant.heads,
        BLOCK=power_of_two(pairs),
        REST=power_of_two(dim - 2 * pairs) if copies_rest else 0,
        INTERLEAVED=interleaved,
        GATHERED=gathered,
        PER_MEMBER=per_token and cos.shape[3] == 2,
        TRANSPOSED=transposed,
        INDEX=ctx.index_type(cos, sin, positions, *operands.values()),
    )
