"""Valid operands for the benchmarks, and where to find the results of ops that return nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.optim import adam_planner, amp_planner, foreach_planner
from flag_gems.runtime.baseline import declare_baseline, plain_baseline
from flag_gems.runtime.registry import OPS

Tensors = list[Tensor]


def _first_list(results: Sequence[Tensor], xs: Tensors, *args: Any, **kwargs: Any) -> Tensors:
    return xs


def _positive(*args: Any) -> None:
    """Every operand, so that it serves for roots and for divisors."""
    for arg in args:
        for x in arg if isinstance(arg, list) else ():
            if isinstance(x, Tensor):
                x.abs_().add_(1)


def _mid_training(*lists: Tensors, **options: Any) -> None:
    *_, squares, peaks, steps = lists
    _positive(squares, peaks)
    torch._foreach_zero_(steps)
    torch._foreach_add_(steps, 10)
    for name, value in (("grad_scale", 2), ("found_inf", 0)):
        if options.get(name) is not None:
            options[name].fill_(value)


def _params_and_moments(results: Sequence[Tensor], *lists: Tensors, **options: Any) -> Tensors:
    return [x for tensors in lists for x in tensors]


def _stock_unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    """CUDA has no kernel for bf16."""
    if grads[0].is_cuda and grads[0].dtype == torch.bfloat16:
        torch._foreach_mul_(grads, inverse_scale.item())
    else:
        amp_planner.unscale.reference(grads, found_inf, inverse_scale)


for _op in OPS.values():
    if _op.planner.__module__ == foreach_planner.__name__:
        _results = {"comparable": _first_list} if _op.writes else {}
        declare_baseline(_op, plain_baseline(_op, make_valid=_positive, **_results))
for _op in (adam_planner.fused_adam_, adam_planner.fused_adamw_):
    declare_baseline(_op, plain_baseline(_op, make_valid=_mid_training, comparable=_params_and_moments))
declare_baseline(
    amp_planner.unscale,
    replace(plain_baseline(amp_planner.unscale, comparable=_first_list), stock=_stock_unscale),
)
