import math
import random

import pytest
import torch

import flag_gems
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


def check_topk(x, k, dim=-1, largest=True, form=None, **options):
    """Which of several equal elements is taken is not specified, so indices need only be right."""
    with running_as(form, ops=ROW_OPS, **options) as witness:
        values, indices = x.topk(k, dim, largest)
    wanted = x.topk(k, dim, largest).values
    torch.testing.assert_close(values, wanted, rtol=0, atol=0, equal_nan=True, check_stride=True)
    torch.testing.assert_close(x.gather(dim, indices), wanted, rtol=0, atol=0, equal_nan=True)
    assert indices.sort(dim).values.diff(dim=dim).all()
    assert witness.launches
    return witness.kernels


@pytest.mark.parametrize("seed", range(20))
def test_any_length_strides_and_dtype(seed):
    rng = random.Random(seed)
    dtype = [*FLOATS, *INTEGERS, torch.bool][seed % 10]
    shape, length = (
        [rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 2))],
        rng.choice([1, 7, 128, 129, 300]),
    )
    shape.insert(dim := rng.randint(0, len(shape)), length)
    x = any_layout(rng, with_extremes(rng, small_integers(rng, shape, dtype)))
    descending, wide = rng.random() < 0.5, seed % 3 == 0
    same_as_aten(lambda x: tuple(x.sort(stable=True, dim=dim, descending=descending)), x, wide=wide)
    if dtype != torch.bool:
        check_topk(x, min(length, rng.choice([1, 5, 70])), dim, descending, wide=wide)


@pytest.mark.parametrize(("length", "merges"), [(128, 0), (256, 1), (257, 2), (4100, 4)])
def test_each_merge_makes_runs_four_times_as_long(length, merges):
    witness = same_as_aten(lambda x: tuple(x.sort(stable=True)), Tensors(torch.bfloat16)(2, length))
    assert witness.kernels == ["sort_runs", *["merge_runs"] * merges]


@pytest.mark.parametrize("shape", [(300, 5), (2, 300)])
def test_sorting_with_a_gpus_tiles(shape):
    same_as_aten(lambda x: tuple(x.sort(stable=True)), Tensors(torch.bfloat16)(*shape), form="sm_90")


def test_zeros_are_equal_and_keep_their_signs():
    x = torch.tensor([0.0, -0.0, 1e-40, -1e-40, 0.0, -0.0], device=DEVICE)
    same_as_aten(lambda x: x.sort(stable=True).values.view(torch.int32), x)


@pytest.mark.parametrize(("experts", "k"), [(8, 2), (60, 4), (256, 8)])
def test_routing_is_one_launch(experts, k):
    assert check_topk(Tensors(torch.bfloat16)(5, experts), k, form="sm_90") == ["pick"]


def test_sampling_does_not_sort_the_vocabulary():
    x = Tensors()(1, 50257)
    x[0, -1] = 9
    assert check_topk(x, 50, form="sm_90") == ["reduce", "pick", "map_candidate", "map_candidate", "pick"]


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("fill", [math.nan, -math.inf])
def test_narrowing_twice_through_rows_of_the_worst_value(largest, fill):
    x = torch.full((1, 1031), fill, device=DEVICE)
    x[0, [700, 701, 1030]] = torch.tensor([math.inf, -5.0, 2.0], device=DEVICE)
    assert check_topk(x, 4, largest=largest, **SMALL_TILES).count("reduce") > 1


def test_a_large_k_sorts_only_the_candidates():
    assert check_topk(Tensors()(2, 2001), 100)[:2] == ["reduce", "sort_runs"]


@pytest.mark.parametrize("count", [0, 3, 64, 65, 128, 129])
@pytest.mark.parametrize("dtypes", [(torch.int64, torch.uint8), (torch.int16, torch.bfloat16)], ids=str)
def test_isin_compares_small_sets_and_searches_large_ones(count, dtypes):
    x = torch.arange(-20, 280, device=DEVICE).view(3, 100).t().to(dtypes[0])
    members = with_extremes(random.Random(0), Tensors()(count, scale=50).abs().round().to(dtypes[1]))
    invert = count % 2 == 1
    # ATen's own search takes two elements that round to one value for a match.
    witness = same_as_aten(
        lambda x: torch.isin(x, members, invert=invert),
        x,
        reference=lambda x: (x[..., None] == members).any(-1) != invert,
    )
    assert ("sort_runs" in witness.kernels) == (count > 64)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("zeros", [6, 7])
def test_isin_promotes_a_number_as_aten_does(dtype, zeros):
    x = torch.tensor([0.1, 1, 2, *[0] * zeros], device=DEVICE).to(dtype)
    numbers = [0.1, 257, 1 + 1e-9, math.nan, torch.tensor(0.1, dtype=torch.float64, device=DEVICE)]
    same_as_aten(lambda x: [(torch.isin(x, n), torch.isin(n, x)) for n in numbers], x)


def test_a_number_that_aten_wraps_for_another_overload_falls_back():
    members = torch.arange(20.0, device=DEVICE)
    with flag_gems.use_gems(policy="triton", exclude=["isin_scalar_tensor"]):
        assert torch.isin(3, members)
        assert not torch.isin(3.5, members)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (7, -0.7, 0.7), (100, 0, 0), (1, -1, 1)])
def test_histc_places_values_on_the_edges_as_aten_does(dtype, bins, low, high):
    x = (torch.arange(-30, 90, dtype=dtype, device=DEVICE) / 10).view(4, 30).t()
    if low != high:
        x[0, 0], x[1, 1] = math.nan, math.inf
    assert "map_tally" in same_as_aten(lambda x: x.histc(bins, low, high), x).kernels


def test_histc_widens_the_range_of_equal_values():
    same_as_aten(lambda x: torch.histc(x, 5, out=x.new_empty(0)), torch.full((9,), 3.0, device=DEVICE))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sort(dim=2),
        lambda x: x.topk(4),
        lambda x: x.topk(-1),
        lambda x: torch.isin(x > 0, x),
        lambda x: x.histc(0),
        lambda x: x.histc(4, 2, 1),
        lambda x: x.histc(4, 0, math.inf),
        lambda x: (x / 0).histc(4),
    ],
)
def test_bad_input_raises_pytorchs_error(call):
    fails_as_aten(call, Tensors()(2, 3))
