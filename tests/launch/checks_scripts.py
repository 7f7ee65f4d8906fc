"""Whole scripts on a Hopper chip with no table of its own, whose memory the host cannot read."""

import contextlib
import io

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.runtime.triton_adapter.gluon import why_no_gluon
from tests.launch.reference import empty
from tests.launch.stand_in import launch_counts

torch.backends.cuda.enable_cudnn_sdp(False)  # It does not start on the stand-in.

WRAPPING_A_NUMBER = {
    "pow": lambda x: 10000.0**x,
    "pow of integers": lambda x: 2 ** x.int(),
    "pow out": lambda x: torch.pow(2.5, x, out=x.new_empty(0)),
    "float_power": lambda x: torch.float_power(2, x),
    "isin": lambda x: torch.isin(2, x),
    "isin out": lambda x: torch.isin(2.5, x, invert=True, out=x.new_empty(0, dtype=torch.bool)),
    "bucketize": lambda x: torch.bucketize(2, x, right=True),
    "searchsorted": lambda x: torch.searchsorted(x.int(), 2.5, out_int32=True),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"policy": "triton"}, {"policy": "triton", "exclude": ["pow.Scalar", "isin_scalar_tensor"]}],
    ids=str,
)
@pytest.mark.parametrize("name", WRAPPING_A_NUMBER)
def test_a_number_that_aten_wraps_on_the_device_is_not_read(name, options):
    x = empty(8, dtype=torch.float16)
    wanted = WRAPPING_A_NUMBER[name](x)
    with flag_gems.use_gems(**options):
        got = WRAPPING_A_NUMBER[name](x)
    assert (got.dtype, got.shape, got.stride()) == (wanted.dtype, wanted.shape, wanted.stride())


@pytest.mark.parametrize(
    "make", [lambda: [empty(8), empty(0)], lambda: [empty(8)[::2]], lambda: [empty(8), empty(8).float()]]
)
def test_zeroing_a_list_changes_versions_as_cuda_does(make):
    ours, theirs = make(), make()
    torch._foreach_zero_(theirs)
    with flag_gems.use_gems(strict=True):
        torch._foreach_zero_(ours)
    assert [x._version for x in ours] == [x._version for x in theirs]


def test_rms_norm_keeps_channels_last():
    x = empty(2, 16, 4, 32).contiguous(memory_format=torch.channels_last)
    with flag_gems.use_gems(strict=True):
        got = F.rms_norm(x, (32,))
    assert got.stride() == F.rms_norm(x, (32,)).stride() == x.stride()


def test_one_for_one_replacements_wait_for_a_measurement():
    x, q = empty(4096, 4096, dtype=torch.float32), empty(4, 32, 2048, 64)
    before, _ = launch_counts()
    with flag_gems.use_gems():
        x @ x, x.softmax(1), F.rms_norm(x, (4096,)), F.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert launch_counts()[0] == before
    for op in ("mm", "softmax", "rms_norm", "attention"):
        assert flag_gems.stats()[op].reasons == {"not measured": 1}
    flag_gems.report(text := io.StringIO())
    assert "not measured" in text.getvalue() and "enable(tune=True)" in text.getvalue()


def test_attention_that_pytorch_leaves_unfused_is_ours():
    q = empty(2, 4, 8, 2048, 64)
    with flag_gems.use_gems():
        F.scaled_dot_product_attention(q, q, q)
    assert flag_gems.stats()["attention"].triton == 1


@pytest.mark.parametrize(
    ("scope", "multiply"),
    [
        (lambda: flag_gems.use_gems(policy="triton"), torch.mm),
        (lambda: flag_gems.use_gems(include=["mm"]), torch.mm),
        (flag_gems.use_gems, flag_gems.mm),
        (contextlib.nullcontext, flag_gems.mm),
    ],
)
def test_whoever_asks_for_our_kernel_gets_it(scope, multiply):
    with scope():
        multiply(empty(4096, 4096), empty(4096, 4096))
    assert flag_gems.stats()["mm"].triton == 1


@pytest.mark.parametrize("policy", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_llama_3_2_1b_step_completes(policy):
    pytest.importorskip("transformers")
    from benchmark.jobs import JOBS

    flag_gems.enable(policy=policy)
    job, device = JOBS["full"], torch.device("cuda")
    model = job.model(device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    model(**job.inputs(device)).loss.backward()
    optimizer.step()
    counts = flag_gems.stats()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert [counts[op].triton for op in ("rms_norm", "rope", "gated")] == [
        33 + 32,
        16,
        16,
    ]  # Some are recomputed.
    assert counts["cross_entropy_in_place"].triton
    # The shipped table has attention's Hopper form far enough ahead for every Hopper chip.
    for op, is_faster in {"mm": False, "attention": not why_no_gluon(), "accumulate_product": False}.items():
        is_ours = policy == "triton" or is_faster
        assert (bool(counts[op].triton), bool(counts[op].native)) == (is_ours, not is_ours)
