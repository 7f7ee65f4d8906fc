from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.ops.norm.ops import fused_add_rms_norm, rms_norm

__all__ = ["GemsRMSNorm", "gems_rms_forward"]


def _normalise(
    x: Tensor, residual: Tensor | None, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return rms_norm(x, shape, weight, eps)
    return fused_add_rms_norm(x, residual, shape, weight, eps)


def gems_rms_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> Tensor | tuple[Tensor, Tensor]:
    """`rms_norm`, or with a residual `fused_add_rms_norm`, which works in place and returns both."""
    return _normalise(x, residual, weight.shape, weight, eps)


class GemsRMSNorm(torch.nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As `gems_rms_forward`."""
        return _normalise(x, residual, self.normalized_shape, self.weight, self.eps)
