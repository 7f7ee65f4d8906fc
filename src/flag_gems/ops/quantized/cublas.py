"""The FP8 matmuls of our layers that cuBLAS is known to run faster on Hopper.

On an H100 ours reached 0.75 of its speed with scales by row, 0.9 with those and fast sums, and 0.69 with
scales by block. Adding each step in fp32 leaves registers for only half a tile.
"""

import torch
from torch import Tensor

from flag_gems.ops.quantized.scalings import BLOCK, FP8
from flag_gems.runtime import calls, policy
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import ALIGNMENT
from flag_gems.runtime.tracing import is_traced
from flag_gems.templates.gemm_tiles import FEW_ROWS

_HAS_LINE_SCALES = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
"""Whether cuBLAS takes scales by row and by block."""


def attempt_in_cublas(
    op: Op,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
) -> Tensor | None:
    """What `quantized_mm` gives, counted as a fallback of `op`; or None, and the caller is to run `op`.

    The call goes through ATen, where a tuning table may still give it to our kernel.
    """
    if not (_HAS_LINE_SCALES and a.is_cuda and calls.weighs_speed()) or is_traced(a):
        return None
    if not current_engine().executor.target(a.device).is_hopper:
        return None
    if not is_faster_in_cublas(a, b, scale_a, scale_b, bias, out_dtype, fast):
        return None
    calls.fall_back(op, policy.NOT_AHEAD, by_policy=True)
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast)


def is_faster_in_cublas(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
) -> bool:
    """Only for calls like those that were timed, which keeps well within what `torch._scaled_mm` accepts."""
    (m, k), n = a.shape, b.shape[1]
    if (b.dtype, out_dtype) != (FP8[0], torch.bfloat16) or a.dtype not in FP8:
        return False
    if m <= FEW_ROWS or not k * n or k % 16 or n % 16 or (a.stride(), b.stride()) != ((k, 1), (1, k)):
        return False
    if bias is not None and (bias.shape, bias.stride(), bias.dtype) != ((n,), (1,), out_dtype):
        return False
    if any(x is not None and x.data_ptr() % ALIGNMENT for x in (a, b, scale_a, scale_b, bias)):
        return False
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        return scale_a.is_contiguous() and scale_b.is_contiguous()
    # Each line of the scales of groups and blocks must start at a multiple of 16 bytes.
    groups, is_whole = k // BLOCK, not (m % 4 or k % (4 * BLOCK) or n % BLOCK)
    layouts = scale_a.shape, scale_a.stride(), scale_b.shape, scale_b.stride()
    is_blocked = layouts == ((m, groups), (1, m), (groups, n // BLOCK), (1, groups))
    return is_whole and is_blocked and bias is None and not fast
