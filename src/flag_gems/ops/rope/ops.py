"""Rotary position embedding, alone and after a norm of q and k."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends import Target
from flag_gems.ops.norm.ops import rms_norm_backward_op
from flag_gems.ops.rope import kernels, workloads
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Planner
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.runtime.tracing import needs_grad
from flag_gems.templates.sizes import FLOATS, ceil_div, gather_cost, power_of_two, warps_for

# Chooses how many tokens and heads one step of the RoPE kernel holds.


@dataclass(frozen=True)
class RopeVariant:
    tokens: int
    heads: int
    warps: int


def default_variant(length: int, heads: int, pairs: int, gathered: bool, target: Target) -> RopeVariant:
    """`heads` is the fewer of q's and k's, so that neither wastes lanes."""
    room = target.max_block // (4 if target.has_vector_buffer else 16)
    tile = max(power_of_two(pairs), room // gather_cost(target) if gathered else room)
    block_heads = power_of_two(heads, most=tile // power_of_two(pairs))
    tokens = tile // power_of_two(pairs) // block_heads
    if length == 1 or target.sizes_tiles_per_call:
        tokens = power_of_two(length, most=tokens)
    # Eight pairs a thread make each access 16 bytes.
    return RopeVariant(
        tokens, block_heads, warps_for(tokens * block_heads * power_of_two(pairs), 8, target.warp_size)
    )


def candidates(default: RopeVariant) -> Iterator[RopeVariant]:
    yield default
    yield replace(default, tokens=default.tokens * 2)
    yield replace(default, tokens=default.tokens * 2, warps=default.warps * 2)
    if default.tokens > 1 and default.warps > 1:
        yield replace(default, tokens=default.tokens // 2, warps=default.warps // 2)


# RoPE in PyTorch: the fallback, the source of the tables' gradients, and what tests compare with.


def rope_reference(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    heads_first: bool,
    dtype: torch.dtype,
    transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    if cos.ndim == 4:
        cos_a, cos_b, sin_a, sin_b = (table[..., member] for table in (cos, sin) for member in (0, -1))
    elif cos.ndim == 3:
        (cos_a, cos_b), (sin_a, sin_b) = cos.chunk(2, -1), sin.chunk(2, -1)
    else:
        if positions is None:
            positions = torch.arange(q.shape[2 if heads_first else 1], device=q.device)[None]
        # Unlike indexing, this refuses a negative position.
        cos_a = cos_b = torch.embedding(cos, positions)
        sin_a = sin_b = torch.embedding(sin, positions)
    if transposed:
        sin_a, sin_b = -sin_b, -sin_a
    cos_a, sin_a, cos_b, sin_b = (t.unsqueeze(1 if heads_first else 2) for t in (cos_a, sin_a, cos_b, sin_b))
    pairs = cos_a.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        turned, rest = x.split([2 * pairs, x.shape[-1] - 2 * pairs], -1)
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        halves = [a * cos_a - b * sin_a, b * cos_b + a * sin_b]
        return torch.cat([torch.stack(halves, -1 if interleaved else -2).reshape(turned.shape), rest], -1).to(
            dtype
        )

    return rotate(q), rotate(k)


def norm_rope_reference(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    round_first: bool,
    interleaved: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    def normalised(x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        unit = (wide * rstd).to(x.dtype).to(wide.dtype) if round_first else wide * rstd
        return unit if weight is None else unit * weight, rstd.flatten()

    (q, q_rstd), (k, k_rstd) = normalised(q, q_weight), normalised(k, k_weight)
    return *rope_reference(q, k, cos, sin, None, interleaved, False, dtype), q_rstd, k_rstd


def rope_backward_reference(
    grad_q: Tensor,
    grad_k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    heads_first: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    return rope_reference(
        grad_q, grad_k, cos, sin, positions, interleaved, heads_first, dtype, transposed=True
    )


def rope_in_place_reference(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> tuple[Tensor, Tensor]:
    new_q, new_k = rope_reference(q, k, cos, sin, positions, interleaved, False, q.dtype)
    return q.copy_(new_q), k.copy_(new_k)


def table_gradients(
    grad_q: Tensor,
    grad_k: Tensor,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    heads_first: bool,
) -> tuple[Tensor, Tensor]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # The rotation is linear in the tables, so their gradients do not depend on their values.
        tables = [torch.zeros_like(table, requires_grad=True) for table in (cos, sin)]
        rotated = rope_reference(
            q, k, tables[0], tables[1], positions, interleaved, heads_first, grad_q.dtype
        )
        grad_cos, grad_sin = torch.autograd.grad(
            rotated, tables, (grad_q, grad_k), create_graph=differentiable
        )
    return grad_cos, grad_sin


# q and k are (batch, length, heads, dim), or (batch, heads, length, dim) if `heads_first`.
#
# cos and sin are either tables of (positions, pairs), read at `positions` or else at each token's index; or
# (batch or 1, length, 2 * pairs), with an angle for each feature, as transformers passes them; or
# (batch or 1, length, pairs, 1 or 2), with an angle for each pair or for each of its members.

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


def _orders(call: Any) -> tuple[Sequence[int], ...]:
    return call.q.order, call.k.order


def _save(call: Any, *results: Tensor) -> Named:
    # q and k are needed only for the gradients of the angles, which few models learn.
    learned = call.cos.requires_grad or call.sin.requires_grad
    return {
        "cos": call.cos,
        "sin": call.sin,
        "positions": call.positions,
        "q": call.q if learned else None,
        "k": call.k if learned else None,
        "dtype": torch.promote_types(call.q.dtype, call.k.dtype),
    }


def _as_pair(tensors: Sequence[Tensor], heads_first: bool) -> tuple[Tensor, Tensor]:
    """The kernel takes q and k, so one alone gets a partner with no heads."""
    first, *rest = tensors
    return first, rest[0] if rest else first.narrow(1 if heads_first else 2, 0, 0)


def _used(grad_q: Tensor | None, grad_k: Tensor | None) -> Named:
    """A result that nothing used gives its input no gradient, which an optimizer tells from zeros."""
    return {name: grad for name, grad in (("q", grad_q), ("k", grad_k)) if grad is not None}


def _gradients(saved: Any, needs: Any, grad_q: Tensor | None, grad_k: Tensor | None) -> Named:
    rotation = saved.cos, saved.sin, saved.positions, saved.interleaved, saved.heads_first
    used = _used(grad_q, grad_k)
    grads = _as_pair(list(used.values()), saved.heads_first)
    found = dict(zip(used, rope_backward_op(*grads, *rotation, saved.dtype), strict=False))
    if saved.q is not None:
        leave_to_pytorch(rope_backward_op, "gradients of cos and sin")
        inputs = _as_pair([getattr(saved, name) for name in used], saved.heads_first)
        found["cos"], found["sin"] = table_gradients(*grads, *inputs, *rotation)
    return found


def _planner(transposed: bool) -> Planner:
    def plan(
        ctx: Context,
        q: TensorSpec,
        k: TensorSpec,
        cos: TensorSpec,
        sin: TensorSpec,
        positions: TensorSpec | None,
        interleaved: bool,
        heads_first: bool,
        dtype: torch.dtype,
    ) -> tuple[TensorSpec, TensorSpec]:
        return _out_of_place(
            ctx, q, k, cos, sin, positions, interleaved, heads_first, dtype, transposed=transposed
        )

    return plan


rope_op = declare(
    "rope",
    aliases=("apply_rotary_pos_emb",),
    reference=rope_reference,
    cases=workloads.rope,
    gradient=Gradient(_save, _gradients),
    orders=_orders,
)(_planner(transposed=False))
rope_backward_op = declare(
    "rope_backward", reference=rope_backward_reference, cases=workloads.rope, custom_op=True, orders=_orders
)(_planner(transposed=True))


def _save_with_norm(call: Any, q: Tensor, k: Tensor, q_rstd: Tensor, k_rstd: Tensor) -> Named:
    inputs = {name: getattr(call, name) for name in ("q", "k", "q_weight", "k_weight", "cos", "sin")}
    return inputs | {"q_rstd": q_rstd, "k_rstd": k_rstd}


def _gradients_with_norm(saved: Any, needs: Any, grad_q: Tensor | None, grad_k: Tensor | None) -> Named:
    """The angles get no gradient."""
    q, k, cos, sin, q_rstd, k_rstd = saved.q, saved.k, saved.cos, saved.sin, saved.q_rstd, saved.k_rstd
    if torch.is_grad_enabled():  # A second derivative needs rstd as a function of q and k.
        *_, q_rstd, k_rstd = norm_rope_reference(
            q, k, None, None, cos, sin, saved.eps, False, saved.interleaved, q.dtype
        )
    used, found = _used(grad_q, grad_k), {}
    grads = _as_pair(list(used.values()), heads_first=False)
    unturned = rope_backward_op(*grads, cos, sin, None, saved.interleaved, False, grads[0].dtype)
    for name, grad in zip(used, unturned, strict=False):
        x, rstd, weight = (q, q_rstd, "q_weight") if name == "q" else (k, k_rstd, "k_weight")
        found[name], found[weight] = rms_norm_backward_op(
            grad, None, x, getattr(saved, weight), rstd, 1, getattr(needs, weight)
        )
    return found


@declare(
    "norm_rope",
    runtime_scalars=("eps",),
    reference=norm_rope_reference,
    cases=workloads.norm_rope,
    gradient=Gradient(_save_with_norm, _gradients_with_norm),
    orders=_orders,
)
def norm_rope_op(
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
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec]:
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


@declare("rope_", writes=("q", "k"), reference=rope_in_place_reference, cases=workloads.rope_)
def rope_in_place_op(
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
    gathered |= per_token and ctx.target.has_vector_buffer and cos.strides[2] != 1
    copies_rest = 2 * pairs < dim and operands["q_out"] is not q
    # The features that do not turn take registers too.
    held = max(pairs, ceil_div(dim - 2 * pairs, 2)) if copies_rest else pairs
    default = default_variant(length, heads, held, gathered, ctx.target)
    shape_class = f"{q.dtype.itemsize * 8}bit tokens{power_of_two(batch * length)} heads{heads} pairs{pairs}"
    variant = ctx.choose(shape_class + " gathered" * gathered, default, lambda: candidates(default))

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


@rope_op.public
def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, each (..., length, heads, dim), by tables of (max_length, dim / 2).

    Without `position_ids`, a token's position is its index. Narrower tables rotate the first features only.
    """
    _validate(q, k, cos, sin, position_ids)
    tokens = q.shape[:-2]
    if q.ndim == 4:
        q4, k4 = q, k
    elif q.ndim == 3:
        q4, k4 = q[None], k[None]
    else:
        q4, k4 = q.flatten(0, -4), k.flatten(0, -4)
        position_ids = None if position_ids is None else position_ids.expand(tokens).flatten(0, -2)
    if position_ids is not None and position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, -1)
    args = (q4, k4, cos, sin, position_ids, bool(rotary_interleaved))
    if inplace and q.ndim <= 4 and rope_in_place_op.attempt_in_place((q, k), *args):
        return q, k
    if inplace and needs_grad((cos, sin)):
        args = (q4.clone(), k4.clone(), *args[2:])  # Their gradients need q and k as they were.
    new_q, new_k = rope_op(*args, False, q.dtype)
    if q.ndim != 4:
        new_q, new_k = new_q.reshape(q.shape), new_k.reshape(k.shape)
    return (q.copy_(new_q), k.copy_(new_k)) if inplace else (new_q, new_k)


def _validate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None) -> None:
    if q.ndim < 3 or (q.shape[:-2], q.shape[-1], q.dtype) != (k.shape[:-2], k.shape[-1], k.dtype):
        raise ValueError(
            "q and k must be (..., length, heads, dim) and differ only in heads; found "
            f"{tuple(q.shape)} of {q.dtype} and {tuple(k.shape)} of {k.dtype}"
        )
    if cos.ndim != 2 or cos.shape != sin.shape or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise ValueError(
            f"cos and sin must be (max_length, {q.shape[-1] // 2}) or narrower; found "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if position_ids is None and q.shape[-3] > cos.shape[0]:
        raise ValueError(f"q has {q.shape[-3]} tokens, but cos and sin have only {cos.shape[0]} positions")
    if position_ids is not None and position_ids.ndim > q.ndim - 2:
        raise ValueError(f"position_ids must be {tuple(q.shape[:-2])}; found {tuple(position_ids.shape)}")
