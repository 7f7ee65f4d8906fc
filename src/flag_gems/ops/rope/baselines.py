"""ATen has no RoPE, so it is timed beside the elementary ops that transformers runs; Liger; Inductor."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.rope import ops
from flag_gems.ops.rope.workloads import norm_rope
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
    never,
    rewriting,
)
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def _stock(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    heads_first: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """In the operands' own dtype, as models do; the reference widens them, which is slower."""
    dim = q.shape[-1]
    if cos.ndim == 4 or cos.shape[-1] != (dim if cos.ndim == 3 else dim / 2):
        return ops.rope_reference(q, k, cos, sin, positions, interleaved, heads_first, dtype or q.dtype)

    def per_feature(table: Tensor) -> Tensor:
        if table.ndim == 2:
            rows = table[None, : q.shape[2 if heads_first else 1]] if positions is None else table[positions]
            table = rows.repeat_interleave(2, -1) if interleaved else torch.cat([rows, rows], -1)
        return table.unsqueeze(1 if heads_first else 2)

    def quarter_turn(x: Tensor) -> Tensor:
        if interleaved:
            return torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
        return torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1)

    cos, sin = per_feature(cos), per_feature(sin)
    return tuple(x * cos + quarter_turn(x) * sin for x in (q, k))


def _liger(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Any,
    interleaved: bool,
    heads_first: bool,
    _: Any,
) -> tuple[Tensor, Tensor]:
    from liger_kernel.transformers.functional import liger_rope

    if cos.ndim != 3 or not heads_first:
        raise NotImplementedError("it takes transformers' layout only")
    return liger_rope(q, k, cos, sin)


def _distinct(x: Tensor) -> Tensor:
    """Less its broadcast dimensions, so that it can be written."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _make_valid(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, *_: Any) -> None:
    """True rotations, so that repeating one in place stays finite."""
    if positions is not None:
        _distinct(positions).random_(cos.shape[0])
    angles = torch.rand(_distinct(cos).shape, device=cos.device) * math.tau
    if cos.ndim == 3:
        angles = torch.cat([angles.chunk(2, -1)[0]] * 2, -1)
    _distinct(cos).copy_(angles.cos())
    _distinct(sin).copy_(angles.sin())


def _bind_backward(forward: Implementation, grad_q: Tensor, grad_k: Tensor, *rest: Any) -> Call:
    # Copies, because Liger's forward overwrites q and k.
    inputs = (grad_q.clone(), grad_k.clone())
    return backward_call(lambda q, k: forward(q, k, *rest), inputs, (grad_q, grad_k))


def _at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    q, k = (dense((1, length, heads, 64), dtype).transpose(1, 2) for heads in (width // 64, -(-width // 256)))
    angles = dense((1, length, 64), dtype)
    return Case(f"length {length}", (q, k, angles, angles, None, False, True, dtype))


def _tiny_in_place(dtype: torch.dtype) -> Iterator[Case]:
    q, k, table = dense((2, 5, 4, 32), dtype), dense((2, 5, 2, 32), dtype), dense((12, 16), dtype)
    yield Case("tiny positions", (q, k, table, table, dense((2, 5), torch.int64), False))
    yield Case("tiny interleaved", (q, k, table, table, None, True))


def _tiny(dtype: torch.dtype) -> Iterator[Case]:
    yield Case("tiny transformers", _at_length(dtype, 9, 128).args)
    for case in _tiny_in_place(dtype):
        yield Case(case.label, (*case.args, False, dtype))


_LIGER = {"Liger": _liger}
_COMPILED = {"torch.compile": compiled(_stock)}

declare_baseline(OPS["rope"], Baseline(_stock, _tiny, _LIGER, _COMPILED, _make_valid, at_length=_at_length))
declare_baseline(
    OPS["rope_backward"], Baseline(_stock, _tiny, _LIGER, _COMPILED, _make_valid, _bind_backward)
)
declare_baseline(
    OPS["rope_"], Baseline(_stock, _tiny_in_place, {}, _COMPILED, _make_valid, work=rewriting(0, 1))
)
declare_baseline(
    OPS["norm_rope"],
    Baseline(
        ops.norm_rope_reference,
        functools.partial(norm_rope, tiny=True),
        {},
        {"torch.compile": compiled(ops.norm_rope_reference)},
        times_stock=never,
    ),
)
