"""8-bit matmuls are timed beside ATen's. An INT8 weight is timed beside dequantising it first."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.quantized.matmul_ops import quantized_mm_reference
from flag_gems.ops.quantized.scalings import dequantize
from flag_gems.runtime.baseline import declare_baseline, never, plain_baseline


def _fill_integers(*args: Any) -> None:
    """Zeros would pass any check."""
    for x in args:
        if isinstance(x, Tensor) and x.dtype == torch.int8:
            x.random_(-127, 128)
    for x in args[2:4]:
        if isinstance(x, Tensor) and x.dtype == torch.float32:
            x.abs_().div_(127)  # Scales that keep the result within float16.


def _scaled_mm(a: Tensor, b: Tensor, left: Tensor, right: Tensor, bias: Any, _: None, *rest: Any) -> Tensor:
    if a.is_cpu:  # Its kernel lacks the scales of blocks.
        return quantized_mm_reference(a, b, left, right, bias, *rest)
    return torch._scaled_mm(a, b, left, right, bias, None, *rest)


def _scaled_mm_v2(*args: Any) -> Tensor:
    a, b, (left,), _, _, (right,), _, _, bias, out_dtype, *_ = args
    if a.is_cpu:  # Only newer versions have a kernel for it.
        return quantized_mm_reference(a, b, left, right, bias, out_dtype)
    return OPS["scaled_mm_v2"].reference(*args)


def _dequantized(results: Any, *_: Any) -> list[Tensor]:
    return [dequantize(*results), results[1].clone()]


declare_baseline(OPS["quantize"], plain_baseline(OPS["quantize"], comparable=_dequantized, times_stock=never))
for _op, _stock in ((OPS["scaled_mm"], _scaled_mm), (OPS["scaled_mm_v2"], _scaled_mm_v2)):
    declare_baseline(_op, dataclasses.replace(plain_baseline(_op), stock=_stock))
declare_baseline(
    OPS["quantized_mm"], plain_baseline(OPS["quantized_mm"], make_valid=_fill_integers, times_stock=never)
)
declare_baseline(OPS["row_scaled_mm"], plain_baseline(OPS["row_scaled_mm"], times_stock=never))
for _op in (OPS["int_mm"], OPS["weight_int8pack_mm"], OPS["int8_linear"]):
    declare_baseline(_op, plain_baseline(_op, make_valid=_fill_integers))
