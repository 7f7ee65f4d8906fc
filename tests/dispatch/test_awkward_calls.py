"""Small calls of the kinds that break operator libraries, with every op enabled."""

import math
import os

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from tests.harness import DEVICE, Tensors, running_as, with_gradients

NAN, INF = math.nan, math.inf


def of(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def layouts_of_results(r):
    image, turned = r(2, 4, 5, 3).permute(0, 3, 1, 2), r(6, 4).T
    same_order = image.relu(), image * r(3, 1, 1), image.half(), torch.cat([image, image], 1), image.flip(2)
    return *same_order, turned + r(4, 6), r(4, 6) + turned, turned[:, ::2].exp()


def dimensions_in_any_order(r):
    x = r(3, 4, 5, 2).permute(2, 0, 3, 1)
    return (
        x.sum((-1, 0)),
        x.mean((2, 0), True),
        x.amax((1, 3)),
        x.sum(()),
        x.argmax(),
        x.softmax(1),
        x.cumsum(0),
    )


def gradient_with_no_strides(r):
    leaves = r(5, 3, 9, grad=True), r(6, 9, grad=True), r(6, grad=True)
    return torch.autograd.grad(F.linear(leaves[0].transpose(0, 1), *leaves[1:]).sum(), leaves)


def lazy_conjugation_and_negation(r):
    z = torch.view_as_complex(r(3, 3, 2)).conj()
    return z * z, z.imag + 1, z.imag.sum(0), z.imag.clone(), r(3, 3).copy_(z.imag)


def nothing_to_reduce(r):
    x = r(3, 0)
    return (
        x.sum(),
        x.sum(1),
        x.prod(1),
        x.mean(1),
        (x > 0).all(),
        (x > 0).any(1),
        x.int().cumsum(1),
        x.logsumexp(1),
    )


def a_batch_of_no_rows(r):
    def layers(table, weight):
        return F.layer_norm(F.embedding(of([], torch.long), table), (8,), weight).softmax(-1)

    return with_gradients(layers, r(5, 8, grad=True), r(8, grad=True))


def ranks_of_promotion(r):
    half, whole, wide = of([1.5, -2], torch.half), of([3, -4], torch.int32), of(2.0, torch.float64)
    by_rank = half * wide, half * wide[None], whole * wide, whole + of(1), half * torch.tensor(3.0)
    mixed = half + half.bfloat16(), whole.char() + whole.abs().byte(), torch.where(whole > 0, half, 0.25)
    return *by_rank, *mixed, whole * 0.5, whole / 2, whole.exp()


def numbers_that_hash_alike(r):
    flags = of([True, False])
    return flags + True, flags + 1, flags + 1.0, flags * True, flags + flags


def integers_that_no_float_holds(r):
    x = of([2**60 + 1, 2**60 + 2, -(2**60)])
    return x.sum(), x.cumsum(0), x.argmax(), x.sort().values, of([-(2**63)] * 5).amax()


def nan_wins_and_padding_does_not(r):
    x, ties = of([[1, NAN, 5, NAN], [4, 9, 1, 0]]), of([[-INF] * 37, [-5.0] * 20 + [-1.0] * 17])
    with_nan = x.max(), x.amin(1), x.argmin(1), *x.max(1), *x.sort(dim=1, stable=True)
    return *with_nan, ties.amax(1), ties.argmax(1), ties.logsumexp(1)


def a_long_masked_prefix(r):
    x = of([[-INF] * 300_000 + [0.0, 1.0, 2.0]])
    return x.softmax(1)[:, -4:], x.log_softmax(1)[:, -4:], x.argmax(1)


def no_label_counts(r):
    x = of([[0.5, -INF, 1], [2, 0, -INF]]).requires_grad_()
    return [y for labels in ([-100, -100], [2, 0]) for y in with_gradients(F.cross_entropy, x, of(labels))]


def every_option_of_cross_entropy(r):
    x, labels, weight = r(2, 5, 3, grad=True), of([[0, 2, 4], [2, 1, 1]]), of([1.0, 2, 3, 0.5, 0])
    losses = [torch.nn.CrossEntropyLoss(weight, None, 2, None, how, 0.2) for how in ("none", "mean", "sum")]
    return [y for loss in losses for y in with_gradients(loss, x, labels)]


def some_parameters_absent_or_frozen(r):
    bias_alone = with_gradients(lambda x, b: F.layer_norm(x, (2, 5), None, b), r(3, 2, 5, grad=True), r(2, 5))
    frozen_input = with_gradients(lambda w: F.layer_norm(r(3, 7), (7,), w), r(7, grad=True))
    return *bias_alone, *frozen_input, F.layer_norm(r(3, 1), (1,))


def negative_and_repeated_indices(r):
    x, index = r(4, 3), of([-1, 0, -1, 3])
    return x[index], x.index_put((index,), r(4, 3), True), x.index_add(0, index % 4, r(4, 3), alpha=2)


def results_are_new_and_views_are_not(r):
    x = r(4, 1)
    results = x + 0, x * 1, x**1, x.sum(1, True), torch.cat([x]), x.clone(), x.contiguous(), x.float()
    x.add_(10)
    return results


def composed_ops_keep_their_gradients(r):
    def functions(x):
        padded = F.pad(x, (1, 2)), x.repeat_interleave(2, 0), x.masked_fill(x > 0, 1), x[1], x[:, ::3]
        return *padded, torch.where(x > 0, x, 0.5), x.T.contiguous(), x.half(), x.square(), x.abs()

    return with_gradients(functions, r(4, 4, grad=True))


def second_derivatives_and_vmap(r):
    x = r(3, 4)
    return torch.func.hessian(lambda x: F.gelu(x).softmax(0).square().sum())(x[0]), torch.vmap(torch.dot)(
        x, x
    )


def widths_around_the_tiles(r):
    rows = [r(2, width) for width in (1, 15, 17, 129, 1025)]
    return [y for x in rows for y in (x.mean(1), x.log_softmax(1))]


CALLS = {name: value for name, value in globals().items() if getattr(value, "__module__", "") == __name__}
del CALLS["of"]


@pytest.mark.parametrize("form", [None, "sm_90"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_values_dtypes_and_strides_are_pytorchs(call, form):
    wanted = call(Tensors())
    with running_as(form, ops=None, strict=False):
        got = call(Tensors())
    torch.testing.assert_close(got, wanted, equal_nan=True, check_stride=True)
    assert any(record.triton for record in flag_gems.stats().values())


REFUSED = {
    "a dimension out of range": lambda r: r(2, 3).sum(2),
    "the maximum of nothing": lambda r: r(2, 0).amax(1),
    "a short weight": lambda r: F.layer_norm(r(2, 8), (8,), r(4)),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_errors_are_pytorchs(call):
    with pytest.raises((IndexError, RuntimeError)) as wanted:
        call(Tensors())
    with running_as(ops=None, strict=False), pytest.raises(wanted.type):
        call(Tensors())


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_never_lose_their_names():
    plain = torch.ones(2, 2, device=flag_gems.device)
    named = plain.refine_names("row", "col")

    def names(x):
        return [y.names for y in (x + x, x.sum(0), x.softmax(1), x @ plain, x.exp())]

    wanted = names(named)
    with flag_gems.use_gems(policy="triton"):
        names(plain)
        if os.environ.get("USE_C_EXTENSION") == "1":
            assert names(named) == wanted
        else:  # PyTorch lets no Python kernel return one.
            with pytest.raises(RuntimeError, match="Named tensors are currently unsupported"):
                names(named)


@pytest.mark.parametrize(
    ("call", "warning"),
    [
        (lambda x: x[:1].var(), "degrees of freedom"),
        (lambda x: torch.nonzero(x, out=x.long()[:3]), "was resized"),
    ],
)
def test_pytorchs_warnings_are_given(call, warning):
    x = torch.ones(4, device=flag_gems.device)
    with flag_gems.use_gems(policy="triton"), pytest.warns(UserWarning, match=warning):
        call(x)


def test_an_index_that_selects_nothing_is_checked_as_pytorch_checks_it():
    x, index = torch.ones(3, 0), torch.tensor([7])
    with flag_gems.use_gems(policy="triton"), pytest.raises((IndexError, RuntimeError)):
        x.T.index_select(1, index)
