import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from flag_gems.ops.catalog import OPS
from tests.harness import DEVICE, INTERPRETED, Tensors, assert_accurate, interpreter_only, running_as

RANDOM_OPS = [name for name, op in OPS.items() if ".ops.random." in op.planner.__module__]
COUNT = 2**17
every_float = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)


def _drawn(call, form=None, seed=0, **options):
    torch.manual_seed(seed)
    with running_as(form, ops=RANDOM_OPS, **options) as witness:
        result = call()
    assert "sample" in witness.kernels
    return result


def _empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def _assert_frequencies(outcomes, chances):
    """Pearson's statistic, within five standard deviations by Wilson and Hilferty's approximation."""
    chances = torch.as_tensor(chances, dtype=torch.float64)
    counts = torch.bincount(outcomes.flatten().long().cpu(), minlength=len(chances))
    assert len(counts) == len(chances) and not counts[chances == 0].any()
    expected = (chances / chances.sum() * outcomes.numel())[chances > 0]
    statistic, freedom = ((counts[chances > 0] - expected) ** 2 / expected).sum(), len(expected) - 1
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 5 * math.sqrt(2 / (9 * freedom))) ** 3


def _philox(key, counter):
    """Philox4x32-10 (Salmon et al., 2011), for one counter."""
    words, keys = [counter, 0, 0, 0], [key & 0xFFFFFFFF, key >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(0xD2511F53 * words[0], 2**32),
            divmod(0xCD9E8D57 * words[2], 2**32),
        )
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def test_every_word_of_philox_is_used():
    torch.manual_seed(0)
    key = _empty(1, dtype=torch.int64).random_().item()
    runs = _drawn(_empty(2, 4, 1024).uniform_)
    for group, place in ((0, 0), (0, 1023), (1, 77)):
        wanted = torch.tensor(_philox(key, group * 1024 + place), dtype=torch.float64) / 2**32
        assert_accurate(runs[group, :, place], wanted, roundings=0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("fill", "to_uniform"),
    [
        (lambda x: x.uniform_(-3, 5), lambda x: (x + 3) / 8),
        (lambda x: x.normal_(2, 3), lambda x: torch.special.ndtr((x - 2) / 3)),
        (lambda x: x.exponential_(4), lambda x: -torch.expm1(-4 * x)),
    ],
    ids=["uniform", "normal", "exponential"],
)
def test_values_follow_their_law_and_are_independent(fill, to_uniform, dtype):
    first, second = _drawn(lambda: [fill(_empty(COUNT, dtype=dtype)) for _ in range(2)])
    u, v = to_uniform(first.double()), to_uniform(second.double())
    _assert_frequencies(u * 256, [1] * 256)
    tails = torch.bucketize(u, u.new_tensor([1e-4, 1e-3, 1 - 1e-3, 1 - 1e-4]))
    _assert_frequencies(tails, [1, 9, 9980, 9, 1])
    # Neighbours, the words of one counter, neighbouring groups, and successive calls.
    for a, b in [*(u.view(-1, 2, lag).unbind(1) for lag in (1, 1024, 2048, 4096)), (u, v)]:
        _assert_frequencies((a * 16).floor() * 16 + (b * 16).floor(), [1] * 256)


def test_normals_are_box_muller_to_fp32s_precision():
    u, v = _drawn(_empty(2, 1024).uniform_).cpu().double()
    angle = 2 * math.pi * (v - 0.5)
    wanted = (-2 * u.log()).sqrt() * torch.stack([angle.cos(), angle.sin()])
    assert_accurate(_drawn(_empty(2, 1024).normal_), wanted)


@every_float
def test_values_stay_in_range_after_rounding(dtype):
    narrow = _drawn(lambda: _empty(COUNT, dtype=dtype).uniform_(1, 1 + 4 * torch.finfo(dtype).eps))
    _assert_frequencies((narrow - 1) / torch.finfo(dtype).eps, [1] * 4)
    assert _drawn(_empty(COUNT, dtype=dtype).uniform_).max() < 1
    assert _drawn(lambda: _empty(COUNT, dtype=dtype).exponential_(1e4)).min() > 0


def test_fp64_has_53_random_bits():
    integers = (_drawn(_empty(COUNT, dtype=torch.float64).uniform_) * 2**53).long()
    for shift in (0, 18):
        _assert_frequencies((integers >> shift) % 256, [1] * 256)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.int64], ids=str)
def test_bernoulli_takes_a_number_or_a_broadcast_tensor(dtype):
    chances = torch.tensor([0, 0.001, 0.5, 1], device=DEVICE)
    plain = _drawn(lambda: _empty(COUNT, dtype=dtype).bernoulli_(0.3))
    columns = _drawn(lambda: _empty(COUNT // 4, 4, dtype=dtype).bernoulli_(chances))
    _assert_frequencies(plain, [0.7, 0.3])
    _assert_frequencies(
        columns.long() + 2 * torch.arange(4, device=DEVICE), [1, 0, 0.999, 0.001, 0.5, 0.5, 0, 1]
    )


def test_normal_broadcasts_its_tensors():
    mean, std = Tensors()(5, 1), Tensors(seed=1)(7).abs()
    wanted = mean.double() + std.double() * _drawn(_empty(5, 7).normal_).double()
    assert_accurate(_drawn(lambda: torch.normal(mean, std)), wanted.cpu())


@pytest.mark.parametrize("seed", range(4))
def test_values_depend_on_neither_target_nor_tiling_nor_gaps(seed):
    rng = random.Random(seed)
    count = rng.choice([1, 1000, 4096, 5000, 9216]) + rng.choice([0, 16, 3])
    dtype = rng.choice([torch.bfloat16, torch.float32, torch.float64])
    wanted = _drawn(_empty(count, dtype=dtype).normal_)
    for form, options in (
        ("sm_90", {"wide": True}),
        (None, {"limits": {"max_block": 2048, "max_programs": 2}}),
    ):
        memory = torch.zeros(count + 1, rng.choice([1, 2]), dtype=dtype, device=DEVICE)
        assert torch.equal(_drawn(memory[1:, 0].normal_, form, **options), wanted)
        assert not memory[0].any() and not memory[:, 1:].any()


def test_a_private_generator_is_used_and_advanced_and_the_global_one_is_not():
    generator = torch.Generator(DEVICE)

    def draws():
        first, second = (_empty(64).normal_(generator=generator) for _ in range(2))
        return first, second, _empty(64).uniform_()

    generator.manual_seed(9)
    first, second, ambient = _drawn(draws)
    generator.manual_seed(9)
    assert torch.equal(_drawn(draws, seed=1)[0], first) and not torch.equal(first, second)
    assert torch.equal(ambient, _drawn(_empty(64).uniform_))


@every_float
def test_dropout_scales_what_it_keeps_and_its_gradient_agrees(dtype):
    x = Tensors(dtype)(64, 300).t().requires_grad_()

    def step():
        out, kept = torch.native_dropout(x, 0.3, True)
        return out, kept, *torch.autograd.grad(out, x, x.detach())

    out, kept, grad = _drawn(step, "sm_90")
    _assert_frequencies(kept, [0.3, 0.7])
    assert out.stride() == kept.stride() == x.stride()
    for got in (out, grad):
        assert_accurate(got, (x.double() * kept / 0.7).cpu(), roundings=2 if dtype == torch.float64 else 1)


def test_dropout_near_certainty_keeps_its_scale_and_nan():
    x = torch.ones(COUNT, device=DEVICE)
    x[0] = math.nan
    out, kept = _drawn(lambda: torch.native_dropout(x, 0.999, True))
    assert out[0].isnan() and kept.any()
    assert_accurate(out[1:], kept[1:].cpu().double() * 1000, roundings=0.25)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_elements_again(reentrant):
    x = torch.ones(500, device=DEVICE, requires_grad=True)

    def step():
        out = checkpoint(lambda x: torch.native_dropout(x, 0.5, True)[0], x, use_reentrant=reentrant)
        out.sum().backward()
        return out

    assert torch.equal(_drawn(step), x.grad) and 0 < x.grad.count_nonzero() < 500


@pytest.mark.skipif(INTERPRETED or DEVICE != "cuda", reason="needs CUDA graphs")
def test_each_replay_of_a_graph_draws_afresh():
    x, graph = _empty(1000), torch.cuda.CUDAGraph()

    def capture():
        x.uniform_()
        with torch.cuda.graph(graph):
            x.uniform_()

    _drawn(capture)
    graph.replay()
    first = x.clone()
    graph.replay()
    assert not torch.equal(first, x)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e37])
@pytest.mark.parametrize(("rows", "samples"), [(8000, 1), (2, 8000)], ids=["race", "lottery"])
def test_multinomial_follows_its_weights(rows, samples, scale):
    chances = [0, 3, 0, 0, 1, 0.2, 9, 0]
    weights = torch.tensor(chances, device=DEVICE).mul(scale).expand(rows, -1)
    _assert_frequencies(_drawn(lambda: torch.multinomial(weights, samples, True)), chances)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_only_what_a_filter_left_in_each_row(replacement):
    weights = torch.zeros(2, 3001, dtype=torch.bfloat16, device=DEVICE)
    weights[0, [0, 1500, 1501]] = weights[1, [7, 2999, 3000]] = 0.3
    drawn = _drawn(lambda: torch.multinomial(weights, 60 if replacement else 3, replacement))
    assert [row.unique().tolist() for row in drawn] == [[0, 1500, 1501], [7, 2999, 3000]]


def test_multinomial_without_replacement_draws_in_turn():
    chances = [0.5, 0.3, 0.15, 0.05]
    drawn = _drawn(lambda: torch.multinomial(torch.tensor(chances, device=DEVICE).expand(6000, -1), 2))
    pairs = [a * b / (1 - a) * (a != b) for a, b in itertools.product(chances, repeat=2)]
    _assert_frequencies(drawn[:, 0] * 4 + drawn[:, 1], pairs)


@interpreter_only
@pytest.mark.parametrize("row", [[0, 0, 0], [1, -1, 1], [1, math.nan, 1], [1, 1, math.inf]])
@pytest.mark.parametrize(("samples", "replacement"), [(1, False), (2, False), (2, True)])
def test_invalid_weights_are_an_error(row, samples, replacement):
    with pytest.raises(IndexError, match="probabilit"):
        _drawn(lambda: torch.multinomial(torch.tensor([[1.0, 2, 3], row]), samples, replacement))


@interpreter_only
def test_invalid_tensors_of_parameters_are_an_error():
    with pytest.raises(IndexError, match="probabilities"):
        _drawn(lambda: torch.bernoulli(torch.tensor([0.5, 1.5])))
    with pytest.raises(IndexError, match="std"):
        _drawn(lambda: torch.normal(0.0, torch.tensor([0.5, -1])))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(0.2, 0.1),
        lambda x: x.normal_(0, -1),
        lambda x: x.exponential_(0),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.expand(2, 3).uniform_(),
        lambda x: torch.multinomial(x, 4),
    ],
)
def test_bad_arguments_raise_pytorchs_error(call):
    with running_as(ops=RANDOM_OPS, strict=False) as witness, pytest.raises(RuntimeError):
        call(torch.ones(3, device=DEVICE))
    assert not witness.launches


def test_randperm_is_a_uniform_permutation():
    order = _drawn(lambda: torch.randperm(6000, device=DEVICE, dtype=torch.int32))
    assert torch.equal(order.sort().values.cpu(), torch.arange(6000, dtype=torch.int32))
    _assert_frequencies(order // 600 * 10 + torch.arange(6000, device=DEVICE) // 600, [1] * 100)
    patterns = order.view(-1, 3).argsort()[:, :2]
    _assert_frequencies(patterns[:, 0] * 3 + patterns[:, 1], 1 - np.eye(3).flatten())
