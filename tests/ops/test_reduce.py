import math
import random

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.reduce.ops import sum_into
from flag_gems.runtime.context import Conditions, Context
from flag_gems.runtime.specs import TensorSpec
from tests.harness import DEVICE, Tensors, running_as
from tests.ops.row_checks import (
    FLOATS,
    INTEGERS,
    ROW_OPS,
    SMALL_TILES,
    any_layout,
    fails_as_aten,
    same_as_aten,
    small_integers,
    with_extremes,
)

NAN, INF = math.nan, math.inf
norm = torch.linalg.vector_norm


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def planned(shape, dims):
    ctx = Context(Conditions(named_target("sm_90")), first_buffer=2)
    kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
    sum_into(ctx, TensorSpec.dense(shape, torch.bfloat16), dims, TensorSpec.dense(kept, torch.float32))
    return ctx.steps


@pytest.mark.parametrize("seed", range(20))
def test_any_shape_strides_dimensions_and_dtype(seed):
    rng = random.Random(seed)
    dtype = [*FLOATS, *INTEGERS, torch.bool][seed % 10]
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(1, 5))]
    dims, keep = rng.sample(range(-len(shape), 0), rng.randint(1, len(shape))), rng.random() < 0.5
    plain = small_integers(rng, shape, dtype)
    x, spiky = any_layout(rng, plain), any_layout(rng, with_extremes(rng, plain))

    def everything(x, spiky):
        results = [x.sum(dims, keep), x.prod(dims[0], keep), spiky.amax(dims, keep), spiky.all(dims, keep)]
        results += [*spiky.min(dims[0], keep), *spiky.aminmax(dim=dims[0]), spiky.count_nonzero(dims)]
        return results if dtype == torch.bool else [*results, spiky.argmax()]

    same_as_aten(everything, x, spiky, wide=seed % 3 == 0, **(SMALL_TILES if seed % 4 == 1 else {}))


SPLIT = {
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.mean(dim),
    "amin": lambda x, dim: x.amin(dim),
    "any": lambda x, dim: (x > 3).any(dim),
    "var": lambda x, dim: x.var(dim, correction=0.5),
    "norm": lambda x, dim: norm(x, 2, dim),
    "3-norm": lambda x, dim: norm(x, 3, dim),
}


@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.parametrize(("shape", "dim"), [((701,), 0), ((170, 3), 0), ((5, 2, 70), (0, 2))])
def test_few_results_are_split_across_programs(name, shape, dim):
    witness = same_as_aten(SPLIT[name], Tensors()(*shape), dim, rtol=1e-5, atol=1e-5, **SMALL_TILES)
    assert witness.kernels == ["reduce", "reduce"]


@pytest.mark.parametrize("fill", [-INF, -3.0, INF, NAN])
def test_the_first_of_equal_extremes_wins_across_splits(fill):
    x = torch.full((3, 530), fill, device=DEVICE)
    x[1, [200, 264, 500]], x[2, [130, 529]] = 7.0, NAN
    witness = same_as_aten(lambda x: (*x.max(1), x.argmin(1), *x.aminmax(dim=1)), x, **SMALL_TILES)
    assert len(witness.launches) == 6


def test_a_position_counts_in_logical_order():
    x = torch.zeros(70, 9, device=DEVICE).t()
    x[5, 3] = x[2, 68] = 1
    same_as_aten(torch.argmax, x, **SMALL_TILES)


def test_large_integers_stay_exact():
    x = tensor([2**60 + 1, 2**60 + 2, -(2**63), -(2**63)])
    same_as_aten(lambda x: (x[:2].sum(), x.argmax(), *x.min(0), x[2:].amax(), *x[2:].max(0)), x)


def test_half_types_accumulate_in_fp32():
    x = torch.ones(3000, dtype=torch.bfloat16, device=DEVICE)
    same_as_aten(lambda x: (x.sum(), x.mean(0), (x.half() * 60000).mean(0), norm(x.half() * 300)), x)


def test_the_input_is_converted_to_dtype_first():
    x = tensor([0.6, 0.6, -1.7, 100.0, 100.0])
    same_as_aten(lambda x: [x.sum(0, dtype=dtype) for dtype in (torch.int8, torch.bool, torch.float64)], x)


@pytest.mark.parametrize("options", [{}, SMALL_TILES], ids=["whole", "split"])
def test_variance_survives_a_large_mean_and_an_outlier(options):
    x = Tensors()(4, 700)
    x[0] += 1e4
    x[1, 0], x[2], x[3] = 1e4, 0.1, 1e30
    same_as_aten(lambda x: x.var(1), x, reference=lambda x: x.double().var(1).float(), rtol=1e-4, **options)


def test_no_elements_give_the_identity():
    x = torch.empty(3, 0, device=DEVICE)
    same_as_aten(lambda x: (x.sum(), x.sum(0), x.prod(1), x.mean(1), x.all(), x.any(1), norm(x, 3, 1)), x)


@pytest.mark.parametrize("order", [0, 1, 2, INF, -INF, 0.5, -1.5])
def test_norms_of_zeros_infinities_and_nan(order):
    x = tensor([[0, 0, 0], [0, -2, 3], [1, -INF, 2], [1, NAN, INF], [1, 2, -3]])
    same_as_aten(lambda x: (norm(x, order, 1), norm(x[4:, :1] * 1e30, order)), x, rtol=1e-6)


def test_an_empty_list_is_every_dimension_except_for_any_and_all():
    same_as_aten(lambda x: (x.sum([]), x.amax([]), x.any([]), x.all([])), tensor([[0, 2], [3, 4]]))


def test_out_may_be_strided_or_empty():
    x, values, indices = Tensors()(3, 4, 5), Tensors()(5, 3).t(), tensor([], torch.int64)
    with running_as(ops=ROW_OPS) as witness:
        torch.max(x, 1, out=(values, indices))
    assert "reduce" in witness.kernels
    torch.testing.assert_close((values, indices), tuple(x.max(1)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum(2),
        lambda x: x.sum((1, -1)),
        lambda x: x.amax(1),
        lambda x: x.argmin(),
        lambda x: x.max(),
        lambda x: x.long().mean(0),
        lambda x: norm(x, INF, 1),
        lambda x: norm(x, dtype=torch.float16),
    ],
)
def test_bad_input_raises_pytorchs_error(call):
    fails_as_aten(call, torch.empty(2, 0, device=DEVICE))


@pytest.mark.parametrize(
    ("shape", "dims"), [((2**26,), (0,)), ((16384, 4096), (0,)), ((128, 64, 56, 56), (0, 2, 3))]
)
def test_few_results_still_fill_a_gpu_without_a_copy(shape, dims):
    first, second = planned(shape, dims)
    assert first.programs >= 4 * named_target("sm_90").processors
    assert first.arguments["x"].slot == -1
    assert second.arguments["x"].numel < math.prod(shape) / 100


def test_offsets_past_2_to_the_31_are_wide():
    assert [str(planned((rows, 2**16), (1,))[0].arguments["INDEX"]) for rows in (2**14, 2**15)] == [
        "int32",
        "int64",
    ]
