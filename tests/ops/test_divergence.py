"""The divergence between two output layers, and the rows that a fused loss leaves out."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import flag_gems
from flag_gems.ops.loss import linear_ops
from tests.harness import (
    DEVICE,
    Tensors,
    assert_accurate,
    check,
    counting_multiply_adds,
    every_dtype,
    exact,
    interpreter_only,
    running_as,
    with_gradients,
)
from tests.ops.rare_classes import assert_keeps_rare_classes, rare_classes


def plainly(
    x,
    weight,
    teacher_x,
    teacher_weight,
    bias=None,
    *,
    kind,
    beta=0.5,
    temperature=1.0,
    mask=None,
    reduction="mean",
):
    s = (F.linear(x, weight, bias) / temperature).log_softmax(-1)
    t = (F.linear(teacher_x, teacher_weight) / temperature).log_softmax(-1)

    def kl(p, q):
        return F.kl_div(q, p, reduction="none", log_target=True).sum(-1)

    mixed = ((1 - beta) * s.exp() + beta * t.exp()).log()
    losses = {"kl": kl(t, s), "reverse_kl": kl(s, t), "js": beta * kl(t, mixed) + (1 - beta) * kl(s, mixed)}[
        kind
    ]
    mask = torch.ones_like(losses) if mask is None else mask.to(losses)
    return {"none": losses * mask, "sum": (losses * mask).sum(), "mean": (losses * mask).sum() / mask.sum()}[
        reduction
    ]


def layers(dtype, *rows, classes=70):
    r = Tensors(dtype)
    student = r(*rows, 16, grad=True), r(classes, 16, scale=0.3, grad=True)
    return *student, r(*rows, 24), r(classes, 24, scale=0.3), r(classes, grad=True)


def compare(inputs, roundings=8, limits=None, **options):
    return check(
        lambda *tensors: flag_gems.linear_divergence(*tensors, **options).to(inputs[0].dtype),
        *inputs,
        reference=lambda *tensors: plainly(*tensors, **options),
        roundings=roundings,
        limits=limits,
    )


@every_dtype
@pytest.mark.parametrize(
    ("kind", "reduction"), [("kl", "mean"), ("reverse_kl", "none"), ("js", "sum"), ("js", "none")]
)
def test_each_kind_and_its_gradients(kind, reduction, dtype):
    mask = (torch.arange(10) % 3 > 0).view(2, 5).to(DEVICE)
    ran = compare(layers(dtype, 2, 5), kind=kind, reduction=reduction, beta=0.3, temperature=2.0, mask=mask)
    assert ran.kernels.count("divergence") == 1 + (reduction == "none")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_many_chunks_of_wide_rows_of_which_most_are_masked(reduction, monkeypatch):
    monkeypatch.setattr(linear_ops, "ROW_STEP", 4)
    monkeypatch.setattr(linear_ops, "MOST_ROWS", 4)
    mask = (torch.arange(30) % 5 == 2).to(DEVICE)
    ran = compare(
        layers(torch.float32, 30), kind="js", mask=mask, reduction=reduction, limits={"max_block": 256}
    )
    assert ran.kernels.count("divergence") == (2 if reduction == "mean" else 4)


@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "js"])
def test_classes_that_both_sides_exclude_and_a_batch_with_no_row(kind):
    x, weight, teacher_x, teacher_weight, bias = layers(torch.float32, 4)
    excluded = torch.zeros_like(bias).index_fill(0, torch.arange(5, device=DEVICE), -torch.inf)
    got = flag_gems.linear_divergence(x, weight, teacher_x, teacher_weight, excluded, excluded, kind=kind)
    wanted = plainly(x, weight[5:], teacher_x, teacher_weight[5:], kind=kind)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, (x, weight))) for y in (got, wanted)))
    nobody = torch.zeros(4, dtype=torch.bool, device=DEVICE)
    flag_gems.linear_divergence(x, weight, teacher_x, teacher_weight, kind=kind, mask=nobody).backward()
    assert not x.grad.any() and not weight.grad.any()


@pytest.mark.parametrize("kind", ["kl", "js"])
def test_second_derivatives(kind):
    x, weight, *teacher, bias = layers(torch.float64, 3, classes=5)
    assert torch.autograd.gradgradcheck(
        lambda x, weight, bias: flag_gems.linear_divergence(x, weight, *teacher, bias, kind=kind),
        (x, weight, bias),
        fast_mode=True,
    )


def test_bad_arguments_are_named():
    x, weight, teacher_x, teacher_weight, _ = inputs = layers(torch.float32, 4)
    for message, options in [
        ("kind is", {"kind": "tv"}),
        ("beta is 1", {"beta": 1}),
        ("mask is", {"mask": x[:, 0]}),
    ]:
        with pytest.raises(ValueError, match=message):
            flag_gems.linear_divergence(*inputs, **options)
    with pytest.raises(ValueError, match=r"the teacher of \(4, 69\)"):
        flag_gems.linear_divergence(x, weight, teacher_x, teacher_weight[1:])


def labelled(every, rows=1024):
    r = Tensors()
    target = torch.arange(rows).remainder(50).where(torch.arange(rows) % every == 0, -100)
    return r(rows, 16, grad=True), r(50, 16, grad=True), target.to(DEVICE), r(50, grad=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("every", [3, 2000])
def test_cross_entropy_of_few_labels(every, reduction):
    check(
        lambda *tensors: flag_gems.linear_cross_entropy(*tensors, reduction=reduction),
        *labelled(every, 400),
        reference=lambda x, weight, target, bias: F.cross_entropy(
            F.linear(x, weight, bias), target, reduction=reduction
        ),
        roundings=4,
    )


@interpreter_only
def test_a_quarter_of_the_labels_takes_a_quarter_of_the_matmuls():
    def multiply_adds(every):
        with running_as("sm_90"), counting_multiply_adds() as counts:
            with_gradients(flag_gems.linear_cross_entropy, *labelled(every))
        return sum(counts)

    assert multiply_adds(4) < 0.3 * multiply_adds(1)


def test_a_tracer_sees_no_read_of_the_device():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    inputs = labelled(4, 300)
    with NoReads():
        got = flag_gems.linear_cross_entropy(*inputs)
    torch.testing.assert_close(got, flag_gems.linear_cross_entropy(*inputs))


@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "js"])
def test_a_loss_scale_keeps_the_fp16_gradients_of_rare_classes(kind):
    student, teacher = rare_classes(12, 37, 16), rare_classes(12, 37, 16, logit=-21, seed=1)
    leaves = exact(*student, *teacher)
    (plainly(*leaves, kind=kind) * 2**12).backward()
    with running_as(ops=["mm"]):
        (flag_gems.linear_divergence(*student, *teacher, kind=kind) * 2**12).backward()
    assert_keeps_rare_classes(student[1].grad, leaves[1].grad)
    assert_accurate(student[0].grad, leaves[0].grad, roundings=8)
