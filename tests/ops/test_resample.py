import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, DTYPES, Tensors, assert_accurate, check, running_as, with_gradients

OPS = (
    *("upsample_nearest2d", "upsample_nearest2d_backward", "grid_sampler_2d"),
    *("upsample_bilinear2d", "upsample_bilinear2d_backward"),
)


@pytest.mark.parametrize("seed", range(20))
def test_random_resizes_are_accurate_with_gradients(seed):
    pick = random.Random(seed)
    x = Tensors(pick.choice(DTYPES), seed)(2, pick.choice([2, 16]), pick.randint(3, 9), pick.randint(3, 14))
    x = x.contiguous(memory_format=pick.choice([torch.contiguous_format, torch.channels_last]))
    mode = pick.choice([{}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}])
    if pick.random() < 0.5:
        mode["size"] = (pick.randint(1, 20), pick.randint(1, 20))
    else:
        mode["scale_factor"] = (pick.choice([0.4, 1.0, 1.7, 2.0]), pick.choice([0.6, 1.5, 3.0]))
    resize = lambda x: F.interpolate(x, **mode)  # noqa: E731
    options = {"form": pick.choice([None, None, "sm_90"]), "wide": pick.random() < 0.3}
    ran = check(resize, x.requires_grad_(), ops=OPS, roundings=2, **options)
    assert ran.kernels == [f"map_{mode.get('mode', 'nearest')}", "map_resize_backward"]


@pytest.mark.parametrize(("size", "count"), [(1, 7), (7, 1), (26, 22), (14, 46), (1000, 2999), (2999, 1000)])
def test_the_gradient_of_nearest_counts_exactly_what_was_read(size, count):
    x = torch.arange(float(size), device=DEVICE).view(1, 1, 1, size).requires_grad_()
    with running_as(ops=OPS) as ran:
        y = F.interpolate(x, (1, count))
        (grad,) = torch.autograd.grad(y.sum(), x)
    assert len(ran.launches) == 2 and torch.equal(y, F.interpolate(x, (1, count)))
    assert torch.equal(grad.flatten().long(), y.flatten().long().bincount(minlength=size))


def test_positions_that_overshoot_the_input_all_reach_its_last_element():
    resize = lambda x: torch.ops.aten.upsample_bilinear2d(x, [12, 11], False, 1.5, 0.5)  # noqa: E731
    x = Tensors()(1, 2, 3, 4, grad=True)
    assert check(resize, x, ops=OPS).kernels == ["map_bilinear", "map_resize_backward"]


def test_fp64_keeps_its_coordinates_in_fp64():
    x = Tensors(torch.float64)(1, 2, 5, 7, grad=True)
    resize = lambda x: F.interpolate(x, (11, 3), mode="bilinear")  # noqa: E731
    with running_as(ops=OPS) as ran:
        got = with_gradients(resize, x)
    assert len(ran.launches) == 2
    torch.testing.assert_close(got, with_gradients(resize, x), rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    list(
        itertools.product(
            ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]
        )
    ),
)
def test_each_way_of_sampling_is_accurate(mode, padding, corners):
    r = Tensors(torch.float16)
    x, grid = r(2, 5, 6, 3).permute(0, 3, 1, 2), r(2, 2, 4, 7, scale=1.5).permute(0, 2, 3, 1)
    assert check(F.grid_sample, x, grid, mode, padding, corners, ops=OPS).kernels == ["map_sample"]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_wild_points_read_nothing_outside_the_image(mode, padding):
    r = Tensors()
    x, grid = r(1, 2, 4, 4), r(1, 1, 6, 2)
    grid[0, 0, :5, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -3e9])
    with running_as(ops=OPS) as ran:
        got = F.grid_sample(x, grid, mode, padding, False)
    assert ran.kernels == ["map_sample"]
    wanted = F.grid_sample(x, grid, mode, padding, False).cpu().double()
    # What reflection makes of a huge coordinate is all rounding.
    compared = [0, 1, 2, 5] if padding == "reflection" else slice(None)
    assert_accurate(got[..., compared], wanted[..., compared])
