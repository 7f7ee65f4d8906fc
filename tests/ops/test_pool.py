import random

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, DTYPES, Tensors, check, interpreter_only, running_as

OPS = (
    *("avg_pool2d", "avg_pool3d", "avg_pool2d_backward", "col2im"),
    *("adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_avg_pool2d_backward"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "max_pool2d_with_indices_backward"),
)


def random_image(pick, rank, least=1, dtypes=DTYPES):
    """Planar, channels last, stepped or without a batch. Only 2-D pooling has gradients here."""
    r = Tensors(pick.choice(dtypes), pick.randrange(100))
    x = r(2, pick.choice([1, 3, 16]), *(least + pick.randint(0, 12 // rank) for _ in range(rank)))
    layouts = [x, x.movedim(1, -1).contiguous().movedim(-1, 1), torch.stack([x, x], -1)[..., 1], x[0]]
    return pick.choice(layouts).requires_grad_(rank == 2)


def random_windows(pick, rank):
    taps = [pick.randint(1, 4) for _ in range(rank)]
    return taps, [pick.randint(1, 4) for _ in taps], [pick.randint(0, size // 2) for size in taps]


def random_options(pick):
    return {"ops": OPS, "form": pick.choice([None, None, "sm_90"]), "wide": pick.random() < 0.3}


@pytest.mark.parametrize("seed", range(16))
def test_random_averages_are_accurate(seed):
    pick, rank = random.Random(seed), 2 + (seed % 4 == 3)
    arguments = (
        *random_windows(pick, rank),
        pick.random() < 0.5,
        pick.random() < 0.5,
        pick.choice([None, None, 3]),
    )
    pool = F.avg_pool2d if rank == 2 else F.avg_pool3d
    ran = check(pool, random_image(pick, rank, least=4), *arguments, **random_options(pick))
    assert ran.kernels == ["map_average", "map_average_backward"][: 4 - rank]


@pytest.mark.parametrize("seed", range(12))
def test_random_adaptive_averages_are_accurate(seed):
    pick, rank = random.Random(seed), 2 + (seed % 4 == 3)
    pool = F.adaptive_avg_pool2d if rank == 2 else F.adaptive_avg_pool3d
    counts = [pick.randint(2, 9) for _ in range(rank)]
    ran = check(pool, random_image(pick, rank), counts, **random_options(pick))
    assert ran.kernels == ["map_average", "map_average_backward"][: 4 - rank]


def test_adaptive_windows_whose_bounds_need_64_bits_are_found():
    x = Tensors()(1, 1, 70001, grad=True)
    assert check(F.adaptive_avg_pool2d, x, (1, 40000), ops=OPS).kernels[0] == "map_average"


@pytest.mark.parametrize("seed", range(16))
def test_random_maxima_match_in_values_indices_and_strides(seed):
    pick, rank = random.Random(seed), 2 + (seed % 4 == 3)
    pool = F.max_pool2d if rank == 2 else F.max_pool3d
    x = random_image(pick, rank, least=7)
    with torch.no_grad():
        x.round_()  # Many ties.
    arguments = (*random_windows(pick, rank), pick.randint(1, 2), pick.random() < 0.5)
    with running_as(ops=OPS):
        got = pool(x, *arguments, return_indices=True)
    wanted = pool(x, *arguments, return_indices=True)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_stride=True)
    ran = check(lambda x: pool(x, *arguments), x, **random_options(pick))
    assert ran.kernels == ["map_maximum", "map_maximum_backward"][: 4 - rank]


def test_a_volume_without_a_batch_stays_channels_last():
    x = Tensors()(4, 4, 4, 3).movedim(-1, 0)
    with running_as(ops=OPS):
        got = F.max_pool3d(x, 2)
    assert got.stride() == (1, 12, 6, 3)
    assert torch.equal(got, F.max_pool3d(x.contiguous(), 2))


def test_nan_wins_and_a_window_of_minus_infinity_names_its_first_element():
    x = torch.full((1, 1, 4, 6), -torch.inf, device=DEVICE)
    x[0, 0, 0, :3] = torch.tensor([torch.nan, 5, torch.nan])
    with running_as(ops=OPS) as ran:
        got = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    assert ran.kernels == ["map_maximum"]
    assert got[1].flatten().tolist() == [0, 2, 3, 6, 7, 9]
    torch.testing.assert_close(got, F.max_pool2d(x, 3, 2, 1, return_indices=True), equal_nan=True)


@interpreter_only
@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
def test_integers_are_exact(pool):
    x = (torch.arange(50).view(2, 5, 5) * 7 % 11 - 8) * (2**55 + 1)
    with running_as(ops=OPS) as ran:
        got = pool(x, 3, 1, 1)
    assert ran.launches and torch.equal(got, pool(x, 3, 1, 1))


def test_a_strided_out_gets_the_functional_result():
    """PyTorch's CPU kernel for this overload writes as if `out` were contiguous."""
    x, out = Tensors()(2, 4, 4, 4), torch.zeros(2, 2, 2, 2, 2, device=DEVICE)
    with running_as(ops=OPS):
        torch.ops.aten.avg_pool3d.out(x, [2, 2, 2], out=out[..., 0])
    torch.testing.assert_close(out[..., 0], F.avg_pool3d(x, 2))
    assert not out[..., 1].any()


@pytest.mark.parametrize("seed", range(8))
def test_random_folds_are_accurate(seed):
    pick = random.Random(seed)
    (taps, stride, padding), dilation = random_windows(pick, 2), [pick.randint(1, 3), pick.randint(1, 2)]
    image = random_image(pick, 2, least=10).detach()
    columns = F.unfold(image, taps, dilation, padding, stride).mT.contiguous().mT
    ran = check(F.fold, columns, image.shape[-2:], taps, dilation, padding, stride, **random_options(pick))
    assert ran.kernels == ["map_fold"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.avg_pool2d(x, 2, padding=2),
        lambda x: F.avg_pool2d(x, 2, divisor_override=0),
        lambda x: F.avg_pool3d(x, 3, padding=1),
        lambda x: F.max_pool2d(x, 5),
        lambda x: F.max_pool2d(x, 2, stride=0),
        lambda x: F.max_pool2d(x[:, :0], 2),
        lambda x: F.fold(x[0], (4, 4), 2),
    ],
)
def test_invalid_windows_raise_pytorchs_error(call):
    with running_as(ops=OPS, strict=False) as ran, pytest.raises(RuntimeError):
        call(Tensors()(1, 2, 4, 4))
    assert not ran.launches
