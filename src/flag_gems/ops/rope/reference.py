"""RoPE in PyTorch: the fallback, the source of the tables' gradients, and what tests compare with."""

import torch
from torch import Tensor


def rope(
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


def norm_rope(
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
    return *rope(q, k, cos, sin, None, interleaved, False, dtype), q_rstd, k_rstd


def rope_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    heads_first: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    return rope(grad_q, grad_k, cos, sin, positions, interleaved, heads_first, dtype, transposed=True)


def rope_(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> tuple[Tensor, Tensor]:
    new_q, new_k = rope(q, k, cos, sin, positions, interleaved, False, q.dtype)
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
        rotated = rope(q, k, tables[0], tables[1], positions, interleaved, heads_first, grad_q.dtype)
        grad_cos, grad_sin = torch.autograd.grad(
            rotated, tables, (grad_q, grad_k), create_graph=differentiable
        )
    return grad_cos, grad_sin
