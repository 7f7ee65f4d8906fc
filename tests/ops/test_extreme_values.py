"""Values far from 1, where a rounding that is usually harmless shows."""

import math

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from tests.harness import DEVICE, Tensors, assert_accurate, every_form, exact, running_as, with_gradients


@every_form
@pytest.mark.parametrize("variety", ["plain", "causal", "additive mask"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1024), (torch.bfloat16, 1e5), (torch.float16, 1024)], ids=str
)
@pytest.mark.parametrize("dim", [64, 128])
def test_attention_at_large_scores_gives_each_value_its_whole_gradient(form, variety, dtype, size, dim):
    draw = Tensors(dtype)
    q, k, v = (draw(1, 1, 136, dim, scale=scale, grad=True) for scale in (size, size, 1))
    mask = draw(136, 136) if variety == "additive mask" else None

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=variety == "causal")

    with running_as(form) as ran:
        out, grad_q, grad_k, grad_v = with_gradients(attend, q, k, v, mask)
    assert "attention_grad_kv" in ran.kernels
    wanted = with_gradients(attend, *exact(q, k, v, mask))
    assert_accurate(out, wanted[0])
    assert_accurate(grad_v, wanted[3])
    assert grad_q.isfinite().all() and grad_k.isfinite().all()


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("offset", [1e5, -1e5])
def test_an_offset_that_the_logits_share_costs_no_digits(offset, smoothing):
    logits = (Tensors()(12, 300) + offset).requires_grad_()
    target = torch.arange(12, device=DEVICE)
    with running_as() as ran:
        got = with_gradients(
            lambda x: flag_gems.cross_entropy_loss(x, target, label_smoothing=smoothing), logits
        )
    assert "cross_entropy_backward" in ran.kernels
    wanted = with_gradients(
        lambda x: F.cross_entropy(x, target.cpu(), label_smoothing=smoothing), *exact(logits)
    )
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@every_form
def test_tf32_matmuls_do_not_shrink(form, tf32):
    """Truncated operands lose 0.07% of every product."""
    draw = Tensors()
    a, b = draw(96, 256).abs(), draw(256, 96).abs()
    q, v = torch.zeros(1, 1, 64, 64, device=DEVICE), draw(1, 1, 64, 64).abs()
    with running_as(form) as ran:
        results = a @ b, F.scaled_dot_product_attention(q, q, v)
    assert {launch.arguments["PRECISION"] for launch in ran.launches if "PRECISION" in launch.arguments} == {
        "tf32"
    }
    for got, wanted in zip(results, (a.double() @ b.double(), v.double().mean(2, keepdim=True)), strict=True):
        assert abs((got / wanted).mean().item() - 1) < 2e-5


def test_rounding_to_tf32_keeps_every_nan_and_infinity(tf32):
    a = torch.ones(32, 32, device=DEVICE)
    a.view(torch.int32)[:2, 0] = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32)
    a[2, 0] = math.inf
    with running_as("sm_80"):
        got = a @ torch.ones_like(a)
    assert got[:2].isnan().all() and got[2].isposinf().all() and (got[3:] == 32).all()


@pytest.mark.parametrize("name", ["floor", "ceil", "rsqrt", "sqrt", "log", "reciprocal"])
def test_subnormals_are_not_flushed(name):
    x = torch.tensor([1e-38, -1e-38, 1e-40, -1e-40], device=DEVICE)
    with running_as(ops=[name]) as ran:
        got = getattr(torch, name)(x)
    assert ran.launches
    torch.testing.assert_close(got.cpu(), getattr(torch, name)(x.cpu().double()).float(), equal_nan=True)
