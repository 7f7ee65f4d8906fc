"""LoRA's kernels by themselves. tests/fusion/test_adapters_on_hopper.py has them in models."""

import pytest
import torch

from flag_gems.ops.linear.ops import adapted_mm_op, adapter_gradients_op, cast_adapters_op
from flag_gems.ops.quantized.row_scaled_ops import row_scaled_mm_op
from flag_gems.runtime import calls
from tests.harness import Tensors, assert_accurate, exact, running_as
from tests.ops.test_quantized import E4M3, E5M2, needs_fp8, operands

BF16 = torch.bfloat16
SMALL_TILE = {"block_m": 64, "block_n": 64, "limits": {"processors": 3}}
"""So that each program takes several tiles."""


def adapter(r, m, n, rank, transposed):
    """Its hidden values lie among others, which are NaN."""
    hidden = r(m, rank + 16) * torch.nan
    hidden[:, 8:-8] = r(m, rank)
    return hidden[:, 8:-8], r(n, rank).T if transposed else r(rank, n)


@pytest.mark.parametrize(
    ("dtype", "rank", "transposed", "addend"),
    [
        (BF16, 8, True, None),
        (BF16, 48, False, ()),
        (torch.float16, 16, True, (150,)),
        (BF16, 72, False, None),
    ],
    ids=["forward", "bias", "residual", "two more steps"],
)
def test_an_adapter_is_more_steps_of_its_layers_matmul(dtype, rank, transposed, addend):
    r, (m, k, n) = Tensors(dtype), (150, 104, 136)
    args = r(m, k), r(n, k).T if transposed else r(k, n), *adapter(r, m, n, rank, transposed)
    args += (None if addend is None else r(*addend, n),)
    with running_as("sm_90", block_k=64, **SMALL_TILE) as witness:
        got = calls.run(adapted_mm_op, *args)
    a, b, hidden, up, added = exact(*args)
    assert_accurate(got, a @ b + hidden @ up + (0 if added is None else added))
    assert witness.kernels == ["gemm_with_adapter"]


@pytest.mark.parametrize(
    ("rows", "rank", "dtype", "reason"),
    [
        (64, 8, BF16, "few rows"),
        (80, 4, BF16, "no multiple of 8"),
        (80, 8, torch.float32, "autocast would"),
    ],
)
def test_an_adapter_that_cannot_be_a_step_says_why(rows, rank, dtype, reason):
    r = Tensors(BF16)
    args = r(rows, 32), r(48, 32).T, r(rows, rank, dtype=dtype), r(48, rank, dtype=dtype).T, None
    with running_as("sm_90"), pytest.raises(calls.FallbackError, match=reason):
        calls.run(adapted_mm_op, *args)


@pytest.mark.parametrize(
    ("m", "n", "rank", "dtype", "processors"),
    [(700, 264, 8, torch.float32, 132), (300, 1160, 24, BF16, 20), (3, 16, 16, torch.float32, 132)],
)
def test_both_gradients_come_from_one_read(m, n, rank, dtype, processors):
    r = Tensors(BF16)
    grad, (hidden, up) = r(m, n), adapter(r, m, n, rank, True)
    beside = torch.full_like(r(m, rank + 8), 7)
    with running_as("sm_90", block_n=128, limits={"processors": processors}) as witness:
        got = calls.run(adapter_gradients_op, grad, hidden, up.T, beside[:, 8:], 1.5, -2.0, dtype)
    grad, hidden, up = exact(grad, hidden, up)
    assert_accurate(got, -2 * grad.T @ hidden)
    assert_accurate(beside[:, 8:], 1.5 * grad @ up.T)
    assert got.dtype == dtype and (beside[:, :8] == 7).all()
    assert witness.kernels == ["through_up", "sum_adapter_parts"]


def test_adapters_are_stacked_and_cast_in_one_launch():
    r = Tensors()
    downs, ups = [r(3, 700), r(8, 700)], [r(1024, 3), r(5, 8)]
    with running_as("sm_90") as witness:
        aligned = calls.run(cast_adapters_op, downs[::-1], ups, BF16)
        assert witness.kernels == ["each_cast_adapter"]
        unaligned = calls.run(cast_adapters_op, downs, [], BF16)
    wanted = [x.to(BF16) for x in (torch.cat(downs[::-1]), *ups, torch.cat(downs))]
    torch.testing.assert_close([*aligned, *unaligned], wanted, rtol=0, atol=0)


@needs_fp8
@pytest.mark.parametrize(
    ("form", "m", "rank", "transposed", "addend", "kernels"),
    [
        ("sm_90", 150, 8, True, "bias", ["gemm_row_scaled"]),
        ("sm_90", 150, 48, False, "total", ["gemm_row_scaled"]),
        ("sm_90", 150, None, False, "total", ["gemm"]),
        ("sm_90", 150, 72, False, None, ["gemm", "gemm"]),
        ("sm_90", 20, 16, True, "total", ["gemm", "gemm"]),
        ("sm_89", 150, 4, True, "bias", ["gemm", "gemm"]),
    ],
)
def test_an_fp8_matmul_takes_an_adapter_and_an_addend(form, m, rank, transposed, addend, kernels):
    r, n = Tensors(BF16), 136
    (a, b, scale_a, scale_b), wanted = operands(
        m, 160, n, ("row", "row"), (E4M3 if transposed else E5M2, E4M3)
    )
    if not transposed:  # As a gradient that has the weight's scales in it.
        wanted, scale_b = wanted / scale_b.cpu().double(), None
        wanted, scale_a = wanted / 512, scale_a / 512
    hidden, up = adapter(r, m, n, rank, transposed) if rank else (None, None)
    added = {"bias": r(n), "total": r(m, n), None: None}[addend]
    wanted += (0 if added is None else exact(added)[0]) + (torch.mm(*exact(hidden, up)) if rank else 0)
    args = a, b, scale_a, scale_b, added, hidden, up, BF16, False
    assert_accurate(row_scaled_mm_op.reference(*args), wanted)
    with running_as(form, **SMALL_TILE) as witness:
        got = row_scaled_mm_op(*args, *[added] * (addend == "total"))
    assert_accurate(got, wanted)
    assert (got is added) == (addend == "total") and witness.kernels == kernels
