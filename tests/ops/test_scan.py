import math
import random

import pytest
import torch

from tests.harness import DEVICE, Tensors
from tests.ops.row_checks import (
    FLOATS,
    INTEGERS,
    SMALL_TILES,
    any_layout,
    fails_as_aten,
    same_as_aten,
    small_integers,
)


@pytest.mark.parametrize("seed", range(20))
def test_any_shape_strides_and_dtype(seed):
    rng = random.Random(seed)
    dtype = [*FLOATS, *INTEGERS, torch.bool][seed % 10]
    shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randint(1, 4))]
    x, dim = any_layout(rng, small_integers(rng, shape, dtype)), rng.randrange(-len(shape), len(shape))
    options = SMALL_TILES if seed % 4 == 1 else {}
    same_as_aten(lambda x: (x.cumsum(dim), x.nonzero()), x, wide=seed % 3 == 0, **options)


@pytest.mark.parametrize(("shape", "dim"), [((1001,), 0), ((2, 530), 1), ((170, 3), 0), ((2, 140, 2), 1)])
@pytest.mark.parametrize("in_place", [False, True])
def test_long_rows_are_split_across_programs(shape, dim, in_place):
    x = small_integers(random.Random(0), shape, torch.int32)
    scan = (lambda x: x.clone().cumsum_(dim)) if in_place else (lambda x: x.cumsum(dim))
    assert same_as_aten(scan, x, **SMALL_TILES).kernels == ["reduce", "running_sum", "running_sum"]


def test_a_special_value_spoils_only_what_follows():
    x = torch.ones(700, device=DEVICE)
    x[300], x[600] = math.inf, -math.inf
    same_as_aten(lambda x: x.cumsum(0), x, **SMALL_TILES)


def test_sums_are_rounded_once():
    x = torch.ones(3000, dtype=torch.bfloat16, device=DEVICE)
    same_as_aten(lambda x: x.cumsum(0), x, reference=lambda x: x.float().cumsum(0).bfloat16())
    same_as_aten(lambda x: x.cumsum(0), torch.tensor([2**60 + 1, 2**60 + 2, -(2**60)], device=DEVICE))


def test_out_may_be_strided_and_decides_the_dtype():
    def scan(x):
        return torch.cumsum(x, 1, out=x.new_empty((5, 4), dtype=torch.int16).t())

    same_as_aten(scan, Tensors()(4, 5, scale=9))


@pytest.mark.parametrize("values", [0.0, 2.0, [0.0, -0.0], [[math.nan, 0.0], [0.0, 1e-40]]])
@pytest.mark.parametrize("out_shape", [None, (0,)])
def test_nonzero_of_scalars_zeros_and_nan(values, out_shape):
    def nonzero(x):
        return torch.nonzero(x, out=out_shape and x.new_empty(out_shape, dtype=torch.int64))

    same_as_aten(nonzero, torch.tensor(values, device=DEVICE))


def test_nonzero_across_splits():
    assert "map_compact" in same_as_aten(torch.nonzero, Tensors()(3, 300) > 1, **SMALL_TILES).kernels


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.cumsum(2),
        lambda x: x.cumsum_(0, dtype=torch.float64),
        lambda x: x[:1].expand(2, 3).cumsum_(0),
        lambda x: torch.nonzero(x, out=x.new_empty(0)),
    ],
)
def test_bad_input_raises_pytorchs_error(call):
    fails_as_aten(call, Tensors()(2, 3))
