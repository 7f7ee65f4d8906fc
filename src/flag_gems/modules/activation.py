from torch import Tensor, nn

from flag_gems.ops.gate.ops import gelu_and_mul, silu_and_mul


def gems_silu_and_mul(x: Tensor, y: Tensor) -> Tensor:
    return silu_and_mul(x, y)


class GemsSiluAndMul(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return silu_and_mul(x, y)


class GemsGeluAndMul(nn.Module):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return gelu_and_mul(x, y, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
