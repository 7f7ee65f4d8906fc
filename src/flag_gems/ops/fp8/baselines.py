"""PyTorch has none of these ops, so each is only checked against its reference."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.fp8.rows import E4M3
from flag_gems.runtime.baseline import declare_baseline, never, plain_baseline
from flag_gems.runtime.registry import Op

_STEP, _LEAST = 2**-3, 2**-9
"""Between neighbours in E4M3: at most, as a share of their size, and among its subnormal numbers."""


def _settled(op: Op, rounds_inside: bool, results: Sequence[Any], *args: Any) -> list[Any]:
    """FP8 rows are dequantised. A value on the edge may round either way, so one step off counts as equal.

    So it does in the results of an op that `rounds_inside`, where such values are among the terms.
    """
    found, wanted = list(results), op.reference(*args)
    for place, (got, exact) in enumerate(zip(results, wanted, strict=True)):
        if got is not None and got.dtype == E4M3:
            scales = wanted[place + 1]
            got, exact, least = got.float() * results[place + 1], exact.float() * scales, _LEAST * scales
        elif got is not None and rounds_inside:
            least = _STEP * exact.float().square().mean(-1, keepdim=True).sqrt()
        else:
            continue
        # The scales have rounded too.
        found[place] = torch.where((got - exact).abs() <= 1.125 * (_STEP * exact.abs() + least), exact, got)
    return found


def _make_valid(*args: Any) -> None:
    """Scales are positive, and keep sums within float16. Tokens are routed at random."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    for values, scales in itertools.pairwise(tensors):
        if values.dtype == E4M3:
            scales.abs_().add_(0.5).mul_(values.shape[-1] ** -0.5 if values.ndim == 3 else 1)
    for ids in (x for x in tensors if x.dtype == torch.int64):
        experts = next(len(x) for x in tensors if x.ndim == 3)
        ids.copy_(torch.randn(len(ids), experts, device=ids.device).topk(ids.shape[1]).indices)


for _name in ("norm", "norm_backward", "gated", "gated_backward", "transpose", "experts", "experts_backward"):
    _op = OPS[f"fp8_{_name}"]
    _comparable = functools.partial(_settled, _op, "experts" in _name)
    declare_baseline(
        _op, plain_baseline(_op, make_valid=_make_valid, comparable=_comparable, times_stock=never)
    )
