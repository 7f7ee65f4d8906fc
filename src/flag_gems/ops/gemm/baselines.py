"""Matmuls are timed beside the vendor's BLAS."""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import Baseline, Work, declare_baseline, plain_baseline
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def _linear(dtype: torch.dtype, tokens: int, inputs: int, outputs: int) -> tuple[TensorSpec, TensorSpec]:
    return dense((tokens, inputs), dtype), dense((inputs, outputs), dtype, order=(1, 0))


def _batched(dtype: torch.dtype) -> tuple[TensorSpec, TensorSpec]:
    return dense((2, 72, 32), dtype), dense((2, 32, 48), dtype)


def _tiny_mm(dtype: torch.dtype) -> Iterator[Case]:
    yield Case("tiny", _linear(dtype, 136, 80, 48))
    yield Case("tiny few rows", _linear(dtype, 3, 1024, 48))


def _mm_at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    return Case(f"length {length}", _linear(dtype, length, width, width))


def _uneven_groups(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor | None = None, *_: object) -> None:
    if offsets is not None:
        length = b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else a.shape[1]
        ends = (torch.arange(len(offsets)) % 3 + 2).cumsum(0)
        offsets.copy_(ends * length // ends[-1] // 8 * 8)  # CUTLASS wants groups to start on 16 bytes.
        offsets[-1] = length


def _nonempty_groups(work: Work, a: TensorSpec, b: TensorSpec, offsets: Any = None, *_: object) -> Work:
    """A group with no rows leaves its matrix unread."""
    if offsets is None or b.ndim != 3:
        return work
    ends = torch.empty(offsets.shape, dtype=torch.int64)
    _uneven_groups(torch.empty(a.shape, device="meta"), torch.empty(b.shape, device="meta"), ends)
    empty = int((ends.diff(prepend=ends.new_zeros(1)) == 0).sum())
    return replace(work, read=work.read - b.nbytes // b.shape[0] * empty)


def _separate_gate(x: torch.Tensor, gate: Any, up: Any, gate_bias: Any, up_bias: Any, activation: str) -> Any:
    """What an MLP runs when it is not fused, and so what a table must have the fused matmul ahead of."""
    return calls.run(OPS["gated"], F.linear(x, gate, gate_bias), F.linear(x, up, up_bias), activation)


declare_baseline(
    OPS["gated_gemm"],
    dataclasses.replace(plain_baseline(OPS["gated_gemm"]), stock=_separate_gate),
)
declare_baseline(OPS["gemm"], plain_baseline(OPS["gemm"]))
declare_baseline(OPS["epilogue_backward"], plain_baseline(OPS["epilogue_backward"]))
declare_baseline(
    OPS["grouped_mm"], plain_baseline(OPS["grouped_mm"], make_valid=_uneven_groups, work=_nonempty_groups)
)
declare_baseline(OPS["mm"], Baseline(torch.mm, _tiny_mm, at_length=_mm_at_length))
declare_baseline(OPS["bmm"], Baseline(torch.bmm, lambda dtype: [Case("tiny", _batched(dtype))]))
declare_baseline(
    OPS["addmm"],
    Baseline(torch.addmm, lambda dtype: [Case("tiny", (dense((48,), dtype), *_linear(dtype, 72, 32, 48)))]),
)
declare_baseline(
    OPS["baddbmm"],
    Baseline(
        torch.baddbmm,
        lambda dtype: [Case("tiny", (dense((2, 1, 48), dtype), *_batched(dtype)), {"alpha": 0.5})],
    ),
)
