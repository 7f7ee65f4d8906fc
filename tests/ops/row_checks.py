"""Shared by the tests of reductions, scans and sorts: awkward inputs, and a comparison with ATen."""

import math

import pytest
import torch

from flag_gems.ops.catalog import OPS
from tests.harness import DEVICE, running_as

_FAMILIES = tuple(f"flag_gems.ops.{family}." for family in ("reduce", "sorting"))
ROW_OPS = [name for name, op in OPS.items() if op.providers[0].planner.__module__.startswith(_FAMILIES)]

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SMALL_TILES = {"form": "sm_90", "limits": {"max_block": 64, "processors": 1}}
"""A GPU's plans, with tiles so small that a few hundred elements are looped over and split."""


def same_as_aten(function, *inputs, reference=None, rtol=0.0, atol=0.0, form=None, **options):
    """Values, dtypes and strides; returns what was launched, which must be something."""
    wanted = (reference or function)(*inputs)
    with running_as(form, ops=ROW_OPS, **options) as witness:
        got = function(*inputs)
    assert witness.launches
    torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True, check_stride=not reference)
    return witness


def fails_as_aten(function, *inputs):
    with pytest.raises((RuntimeError, IndexError)) as stock:
        function(*inputs)
    with running_as(ops=ROW_OPS, strict=False), pytest.raises(stock.type) as ours:
        function(*inputs)
    assert str(ours.value) == str(stock.value)


def small_integers(rng, shape, dtype):
    """Full of ties, and exact in every dtype."""
    values = [rng.randint(-3 if dtype.is_signed else 0, 3) for _ in range(math.prod(shape))]
    return torch.tensor(values, device=DEVICE).view(shape).to(dtype)


def with_extremes(rng, x):
    """Overwrites a few elements of a contiguous tensor with the values that identities and padding take."""
    if x.is_floating_point():
        extremes = [math.nan, -math.nan, math.inf, -math.inf, -0.0]
    else:
        extremes = (
            [False, True] if x.dtype == torch.bool else [torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max]
        )
    for _ in range(x.numel() // 8):
        x.view(-1)[rng.randrange(x.numel())] = rng.choice(extremes)
    return x


def any_layout(rng, x):
    """x's shape in a random order of dimensions, some of them stepped or broadcast."""
    order = rng.sample(range(x.ndim), x.ndim)
    steps = [rng.choice([1, 1, 1, 2]) for _ in order]
    roomy = x.new_empty([x.shape[dim] * step for dim, step in zip(order, steps, strict=True)])
    view = roomy[tuple(slice(None, None, step) for step in steps)].permute([*map(order.index, range(x.ndim))])
    view.copy_(x)
    return view.narrow(rng.randrange(x.ndim), 0, 1).expand(x.shape) if rng.random() < 0.15 else view
