"""An output layer's matmul, which also gives the log-sum-exp that its loss needs."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.loss import logits_kernels, workloads
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import Epilogue, Variation, chosen_variant, multiply
from flag_gems.templates.sizes import FLOATS, ceil_div, math_dtype

_MERGED_ROWS, _MERGED_TILES = 16, 64


def project_logits_reference(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    z = logits.copy_(F.linear(x, weight, bias)).to(math_dtype(x.dtype))
    lse = z.logsumexp(1)
    return torch.stack([lse, (z - lse[:, None]).logsumexp(1)])


@declare(
    "project_logits", writes=("logits",), reference=project_logits_reference, cases=workloads.project_logits
)
def project_logits_op(
    ctx: Context, logits: TensorSpec, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    """logits = x @ weight^T + bias. Returns (2, rows): each log-sum-exp, and what rounding took from it."""
    ctx.require_dtypes(FLOATS, x)
    require(all(each.dtype == x.dtype for each in (logits, weight, bias) if each), "dtypes differ")
    require(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "shapes do not multiply")
    rows, classes = x.shape[0], weight.shape[0]
    require(logits.shape == (rows, classes) and (not bias or bias.shape == (classes,)), "shapes differ")
    require(logits.numel, "there are no logits")
    ctx.require_writable(logits, x, weight, bias)
    operands = x.unsqueeze(0), weight.transpose(0, 1).unsqueeze(0), logits.unsqueeze(0)
    epilogue = Epilogue(gemm_kernels.scale_and_add, bias.expand((1, rows, classes))) if bias else Epilogue()
    variation = Variation("log sums", {"finish": logits_kernels.keep_sums}, unsplit=True)
    tiles = ceil_div(classes, chosen_variant(ctx, *operands, epilogue, variation)[1].block_n)
    parts, log_sums = ctx.empty((tiles, 2, rows), torch.float32), ctx.empty((2, rows), torch.float32)
    multiply(ctx, *operands, epilogue, replace(variation, values=(parts, logits)))
    ctx.launch(
        logits_kernels.merge_sums,
        ceil_div(rows, _MERGED_ROWS),
        parts=parts,
        log_sums=log_sums,
        m=rows,
        tiles=tiles,
        ROWS=_MERGED_ROWS,
        TILES=_MERGED_TILES,
        INDEX=ctx.index_type(parts),
    )
    return log_sums
