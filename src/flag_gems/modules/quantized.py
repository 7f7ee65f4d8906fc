"""Linear layers that multiply in 8 bits."""

import torch
from torch import Tensor, nn

from flag_gems.ops.quantized.linear_ops import RECIPES, fp8_linear, int8_linear
from flag_gems.ops.quantized.ops import quantize


class GemsFP8Linear(nn.Linear):
    """It has `nn.Linear`'s parameters and state dict, and quantises at each call."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        scaling: str = "row",
        use_fast_accum: bool = False,
    ) -> None:
        if scaling not in RECIPES:
            raise ValueError(f"scaling is {scaling!r}; it must be one of {tuple(RECIPES)}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scaling, self.use_fast_accum = scaling, use_fast_accum

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, scaling: str = "row", use_fast_accum: bool = False
    ) -> "GemsFP8Linear":
        """Shares `linear`'s parameters, so ties and optimizers keep working."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", None, scaling, use_fast_accum)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias, self.scaling, self.use_fast_accum)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scaling={self.scaling!r}"


class GemsInt8Linear(nn.Module):
    """Holds `linear`'s weight frozen, in INT8 with a scale for each output, and shares its bias."""

    weight: Tensor
    scale_bits: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        weight, scale = quantize(linear.weight, torch.int8, "row")
        self.register_buffer("weight", weight)
        # As integers, which `model.half()` leaves alone: a small scale would underflow.
        self.register_buffer("scale_bits", scale.view(torch.int32))

    def forward(self, input: Tensor) -> Tensor:
        return int8_linear(input, self.weight, self.scale_bits.view(torch.float32), self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
