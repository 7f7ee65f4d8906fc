from typing import Any

from torch import Tensor, nn

from flag_gems.ops.loss.linear_ops import cross_entropy_loss, linear_cross_entropy

__all__ = ["GemsCrossEntropyLoss", "GemsLinearCrossEntropyLoss"]


class _Loss(nn.Module):
    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.z_loss = z_loss

    def _options(self) -> dict[str, Any]:
        names = ("weight", "reduction", "ignore_index", "label_smoothing", "softcap", "z_loss")
        return {name: getattr(self, name) for name in names}


class GemsCrossEntropyLoss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """As `cross_entropy_loss`."""
        return cross_entropy_loss(input, target, **self._options())


class GemsLinearCrossEntropyLoss(_Loss):
    """It owns no parameters, so the model's head keeps its own, tied or not."""

    def __init__(self, weight: Tensor | None = None, *, logit_scale: float = 1.0, **options: Any) -> None:
        super().__init__(weight, **options)
        self.logit_scale = logit_scale

    def forward(self, x: Tensor, linear_weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        """As `linear_cross_entropy`."""
        return linear_cross_entropy(
            x, linear_weight, target, bias, logit_scale=self.logit_scale, **self._options()
        )
