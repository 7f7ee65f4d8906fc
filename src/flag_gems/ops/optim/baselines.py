"""Valid operands for the benchmarks, and where to find the results of ops that return nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.optim import foreach_ops
from flag_gems.runtime.baseline import Work, declare_baseline, plain_baseline, rewriting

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


def _adams_work(work: Work, *lists: Any, **options: Any) -> Work:
    unscaled_grads = [] if options.get("grad_scale") is None else [1]
    return rewriting(0, 2, 3, 4, *unscaled_grads)(work, *lists)


def _stock_unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    """CUDA has no kernel for bf16."""
    if grads[0].is_cuda and grads[0].dtype == torch.bfloat16:
        torch._foreach_mul_(grads, inverse_scale.item())
    else:
        OPS["amp_foreach_non_finite_check_and_unscale_"].reference(grads, found_inf, inverse_scale)


for _op in OPS.values():
    if _op.planner.__module__ == foreach_ops.__name__:
        _details: dict[str, Any] = {"comparable": _first_list} if _op.writes else {}
        if _op.writes and _op.name != "foreach_zero_":
            _details["work"] = rewriting(0)
        declare_baseline(_op, plain_baseline(_op, make_valid=_positive, **_details))
for _op in (OPS["fused_adam_"], OPS["fused_adamw_"]):
    declare_baseline(
        _op, plain_baseline(_op, make_valid=_mid_training, comparable=_params_and_moments, work=_adams_work)
    )
declare_baseline(
    OPS["amp_foreach_non_finite_check_and_unscale_"],
    replace(
        plain_baseline(
            OPS["amp_foreach_non_finite_check_and_unscale_"], comparable=_first_list, work=rewriting(0)
        ),
        stock=_stock_unscale,
    ),
)
declare_baseline(
    OPS["adam_step"],
    plain_baseline(
        OPS["adam_step"],
        make_valid=lambda params, grads, means, squares, *_: _positive(squares),
        comparable=lambda results, params, grads, means, squares, *_: [*params, *means, *squares],
        work=rewriting(0, 2, 3),
    ),
)
