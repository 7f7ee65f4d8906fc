"""The gradient of max pooling needs the indices that its forward pass found."""

from typing import Any

import torch

from flag_gems.ops.pool.planner import max_pool2d_with_indices_backward
from flag_gems.runtime.baseline import declare_baseline, plain_baseline


def _find_indices(grad: torch.Tensor, x: torch.Tensor, *arguments: Any) -> None:
    *geometry, indices = arguments
    indices.copy_(torch.ops.aten.max_pool2d_with_indices(x, *geometry)[1])


declare_baseline(
    max_pool2d_with_indices_backward,
    plain_baseline(max_pool2d_with_indices_backward, make_valid=_find_indices),
)
