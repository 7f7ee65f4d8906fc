"""RMSNorm from one attention head's width to rows that no program can hold."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

_WIDTHS = (128, 1024, 2048, 4096, 5120, 8192, 16384, 32768, 131072)
_ELEMENTS = 2**26
_EPS = 1e-5


def _operands(dtype: torch.dtype, widths: tuple[int, ...]) -> Iterator[tuple[str, TensorSpec, TensorSpec]]:
    for width in widths:
        yield f"width {width}", dense((_ELEMENTS // width, width), dtype), dense((width,), dtype)


def rms_norm(dtype: torch.dtype) -> Iterator[Case]:
    for label, x, weight in _operands(dtype, _WIDTHS):
        yield Case(label, (x, None, weight, 1, _EPS, False))
    for label, x, weight in _operands(dtype, (4096,)):
        yield Case(f"{label} llama", (x, None, weight, 1, _EPS, True))
        yield Case(f"{label} residual", (x, x, weight, 1, _EPS, False))


def fused_add_rms_norm(dtype: torch.dtype) -> Iterator[Case]:
    for label, x, weight in _operands(dtype, (4096, 16384, 32768)):
        yield Case(label, (x, x, weight, 1, _EPS))


def rms_norm_backward(dtype: torch.dtype) -> Iterator[Case]:
    for label, x, weight in _operands(dtype, _WIDTHS):
        rstd = dense(x.shape[:1], torch.float32)
        yield Case(label, (x, None, x, weight, rstd, 1, True))
        if x.shape[1] in (4096, 8192):
            yield Case(f"{label} residual", (x, x, x, weight, rstd, 1, True))
