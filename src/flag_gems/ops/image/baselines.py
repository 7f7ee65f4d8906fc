"""What the tools need to time pooling: real indices for a gradient, and a reference for half types."""

from dataclasses import replace
from typing import Any

import torch

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import Baseline, declare_baseline, plain_baseline
from flag_gems.runtime.registry import Op
from flag_gems.templates.sizes import math_dtype


def widened_on_cpu(op: Op) -> Baseline:
    """For an op whose CPU kernel lacks half types, or computes in them where accelerators use fp32."""

    def stock(x: torch.Tensor, *others: Any) -> torch.Tensor:
        if not x.is_cpu:
            return op.reference(x, *others)
        wide = (y.to(math_dtype(y.dtype)) if isinstance(y, torch.Tensor) else y for y in (x, *others))
        return op.reference(*wide).to(x.dtype)

    return replace(plain_baseline(op), stock=stock)


def _find_indices(grad: torch.Tensor, x: torch.Tensor, *arguments: Any) -> None:
    *geometry, indices = arguments
    indices.copy_(torch.ops.aten.max_pool2d_with_indices(x, *geometry)[1])


declare_baseline(OPS["avg_pool3d"], widened_on_cpu(OPS["avg_pool3d"]))
declare_baseline(
    OPS["max_pool2d_with_indices_backward"],
    plain_baseline(OPS["max_pool2d_with_indices_backward"], make_valid=_find_indices),
)


# PyTorch's CPU sampler rounds coordinates to a half type, so there the tools compare with fp32.

declare_baseline(OPS["grid_sampler_2d"], widened_on_cpu(OPS["grid_sampler_2d"]))
