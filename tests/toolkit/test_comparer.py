"""Faults that every user of the comparer must reject, though each is small beside the largest element."""

import functools

import pytest
import torch
import torch.nn.functional as F

from flag_gems.toolkit.comparer import Rounding, difference
from flag_gems.toolkit.measure import check
from flag_gems.toolkit.verify.outcomes import compare
from flag_gems.toolkit.verify.trials import Expected, _allowed
from tests.harness import assert_accurate

BF16 = torch.bfloat16


@functools.cache
def loss_gradient():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(8, 128256, generator=generator).to(BF16).double()
    labels = F.one_hot(torch.arange(8) * 1000, 128256)
    return (logits.softmax(-1) - labels) / 8, -labels / 8


@functools.cache
def product():
    a, b = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0)).to(BF16).double()
    return a @ b


def with_row(x, change):
    return torch.cat([x[:5], change(x[5:6]), x[6:]])


FAULTS = {
    "no softmax term": lambda: loss_gradient(),
    "no softmax term in one row": lambda: (
        x := loss_gradient()[0],
        with_row(x, lambda row: row.clamp(max=0)),
    ),
    "a row of another's": lambda: (product(), with_row(product(), lambda row: product()[4:5])),
    "a row a tenth too large": lambda: (product(), with_row(product(), lambda row: row * 1.1)),
    "a gain of 1%": lambda: (product(), product() * 1.01),
    "a gain of 1% in the loss's gradient": lambda: (x := loss_gradient()[0], x * 1.01),
}


def in_tests(got, exact):
    try:
        assert_accurate(got, exact, roundings=4)
    except AssertionError as fault:
        return fault


def in_benchmarks_and_the_tuner(got, exact):
    return check._difference(
        got, exact.to(BF16), Rounding(torch.finfo(BF16).eps, check._ROUNDINGS, fused=True)
    )


def in_a_checked_run(got, exact):
    return difference(got, exact, Rounding.of(BF16, fused=True), exact.to(BF16))


def in_verify(got, exact):
    native = exact.to(BF16)
    return compare(0, got, Expected(exact, native, _allowed(exact, native, [], [BF16])), None).mismatches


@pytest.mark.parametrize("objects", [in_tests, in_benchmarks_and_the_tuner, in_a_checked_run, in_verify])
@pytest.mark.parametrize("fault", FAULTS)
def test_rounding_passes_and_a_planted_fault_does_not(fault, objects):
    exact, wrong = FAULTS[fault]()
    noise = torch.randn(exact.shape, generator=torch.Generator().manual_seed(1)) * 2**-10
    assert not objects((exact * (1 + noise)).to(BF16), exact)
    assert objects(wrong.to(BF16), exact)
