"""The fused norms are timed beside PyTorch's ops, Llama's layer where one rounds as that does, and rivals."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.norm import reference
from flag_gems.ops.norm.workloads import EPS
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
    plain_baseline,
    rewriting,
)
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def _stock(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, dims: int, eps: float, round_first: bool
) -> tuple[Tensor | None, ...]:
    if round_first:
        return reference.rms_norm(x, residual, weight, dims, eps, round_first)[:2]
    total = x if residual is None else x + residual
    return F.rms_norm(total, list(x.shape[-dims:]), weight, eps), None if residual is None else total


def _stock_in_place(x: Tensor, residual: Tensor, weight: Tensor | None, dims: int, eps: float) -> tuple:
    # A script would keep the new tensor, so no copy into x is charged to PyTorch.
    return F.rms_norm(residual.add_(x), list(x.shape[-dims:]), weight, eps), residual


def _liger(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    dims: int,
    eps: float,
    round_first: bool = False,
) -> tuple[Tensor, ...]:
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm, liger_rms_norm

    if dims != 1 or weight is None:
        raise NotImplementedError("it takes one dimension and a weight")
    # By default its backward overwrites the incoming gradient, which every round here reads again.
    if residual is None:
        return (liger_rms_norm(x, weight, eps, in_place=False),)
    return liger_fused_add_rms_norm(x, residual, weight, eps, in_place=False)


def _save_forward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dims: int,
    _: bool,
) -> None:
    rstd.copy_(reference.rms_norm(x, None, None, dims, EPS, False)[2])


def _bind_backward(
    forward: Implementation,
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dims: int,
    needs_weight: bool,
) -> Call:
    residual, grads = (None, (grad,)) if grad_total is None else (torch.zeros_like(x), (grad, grad_total))

    def norm(x: Tensor, weight: Tensor | None = weight) -> tuple[Tensor, ...]:
        return forward(x, residual, weight, dims, EPS, False)

    return backward_call(norm, (x, weight) if weight is not None and needs_weight else (x,), grads)


def _plain(label: str, dtype: torch.dtype, rows: int, width: int) -> Case:
    return Case(label, (dense((rows, width), dtype), None, dense((width,), dtype), 1, EPS, False))


def _tiny(dtype: torch.dtype) -> Iterator[Case]:
    yield (plain := _plain("tiny", dtype, 9, 96))
    x, _, weight, *_ = plain.args
    yield Case("tiny residual", (x, x, weight, 1, EPS, False))
    yield Case("tiny llama", (x, None, weight, 1, EPS, True))


def _tiny_in_place(dtype: torch.dtype) -> Iterator[Case]:
    x = dense((9, 96), dtype)
    yield Case("tiny", (x, x, dense((96,), dtype), 1, EPS))


def _at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    return _plain(f"length {length}", dtype, length, width)


def _backward_of(case: Case) -> Case:
    x, residual, weight, dims, *_ = case.args
    return Case(case.label, (x, residual, x, weight, dense(x.shape[:1], torch.float32), dims, True))


_LIGER = {"Liger": _liger}
_COMPILED = {"torch.compile": compiled(_stock)}

declare_baseline(OPS["rms_norm"], Baseline(_stock, _tiny, _LIGER, _COMPILED, at_length=_at_length))
declare_baseline(
    OPS["fused_add_rms_norm"],
    Baseline(
        _stock_in_place,
        _tiny_in_place,
        _LIGER,
        {"torch.compile": compiled(_stock_in_place)},
        work=rewriting(0, 1),
    ),
)
declare_baseline(
    OPS["rms_norm_backward"],
    Baseline(
        _stock,
        lambda dtype: [_backward_of(case) for case in _tiny(dtype) if not case.args[-1]],
        _LIGER,
        _COMPILED,
        make_valid=_save_forward,
        bind=_bind_backward,
        at_length=lambda *sizes: _backward_of(_at_length(*sizes)),
    ),
)


def _stock_skip(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, dims: int, eps: float, *_: bool
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.layer_norm(total, x.shape[-dims:], weight, bias, eps), total


def _save_statistics(
    grad: Tensor,
    _: None,
    total: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    rstd: Tensor,
    dims: int,
    *rest: Any,
) -> None:
    for saved, value in zip((mean, rstd), reference.statistics(total, dims, EPS), strict=True):
        saved.copy_(value)


def _bind_skip_backward(
    forward: Implementation, grad: Tensor, _: None, total: Tensor, weight: Tensor, bias: Tensor, *rest: Any
) -> Call:
    zeros, (_mean, _rstd, dims, _output_mask) = torch.zeros_like(total), rest
    return backward_call(
        lambda x, *affine: forward(x, zeros, *affine, dims, EPS), (total, weight, bias), (grad,)
    )


_SKIP: dict[str, Any] = {"stock": _stock_skip, "compiled_rivals": {"torch.compile": compiled(_stock_skip)}}
declare_baseline(OPS["skip_layer_norm"], replace(plain_baseline(OPS["skip_layer_norm"]), **_SKIP))
declare_baseline(
    OPS["skip_layer_norm_backward"],
    replace(
        plain_baseline(
            OPS["skip_layer_norm_backward"], make_valid=_save_statistics, bind=_bind_skip_backward
        ),
        **_SKIP,
    ),
)


def _stock_layer_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], mean: Tensor, rstd: Tensor, *rest: Any
) -> Any:
    if x.is_cpu:  # The cases have an accelerator's fp32 statistics.
        mean, rstd = mean.to(x.dtype), rstd.to(x.dtype)
    return OPS["native_layer_norm_backward"].reference(grad, x, shape, mean, rstd, *rest)


declare_baseline(
    OPS["native_layer_norm_backward"],
    replace(plain_baseline(OPS["native_layer_norm_backward"]), stock=_stock_layer_norm_backward),
)
