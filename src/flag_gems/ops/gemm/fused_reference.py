"""Products with a named epilogue, in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gate import reference as gate


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
    keep: bool,
    config: str | None,
) -> tuple[Tensor, Tensor | None]:
    wide = torch.promote_types(a.dtype, out_dtype)
    sums = a.to(wide) @ b.to(wide) if bias is None else torch.addmm(bias.to(wide), a.to(wide), b.to(wide))
    if activation == "swiglu":
        half = sums.shape[1] // 2
        out = F.silu(sums[:, :half]) * sums[:, half:]
    else:
        out = getattr(F, activation)(sums) if activation else sums
    out = out if residual is None else out + residual
    return out.to(out_dtype), sums.to(a.dtype) if keep else None


def epilogue_backward(grad: Tensor, kept: Tensor, activation: str, dtype: torch.dtype) -> Tensor:
    if activation == "relu":
        return torch.where(kept <= 0, 0, grad).to(dtype)
    kept = kept.to(grad.dtype)
    if activation == "swiglu":
        half = grad.shape[1]
        return torch.cat(gate.gated_backward(grad, kept[:, :half], kept[:, half:], "silu"), 1).to(dtype)
    return gate.gated_backward(grad, kept, torch.ones_like(kept), activation)[0].to(dtype)


def gated_gemm(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
) -> Tensor:
    return gate.gated(F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias), activation)
