import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.attention import ops
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import DescriptorSpec, TensorSpec
from tests.harness import (
    DEVICE,
    DTYPES,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    every_form,
    exact,
    running_as,
    with_gradients,
)

sdpa = F.scaled_dot_product_attention
ALL_THREE = ["attention", "attention_grad_q", "attention_grad_kv"]
SMALL_TILE = {"owned": 32, "walked": 16, "warps": 4}
# The weights are rounded once before each second matmul, and so is the result.
ROUNDINGS = 2.0


def by_definition(q, k, v, mask=None, *, is_causal=False, scale=None, enable_gqa=False, factors=1.0):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (torch._safe_softmax(scores, -1) * factors) @ v


def check_attention(*inputs, form=None, forced=None, **options):
    reference = functools.partial(by_definition, **options)
    function = functools.partial(sdpa, **options)
    return check(function, *inputs, reference=reference, roundings=ROUNDINGS, form=form, **(forced or {}))


def qkv(r, queries, keys, dim, *, heads=2, kv_heads=None, v_dim=None, batch=1):
    shapes = [(queries, heads, dim), (keys, kv_heads or heads, dim), (keys, kv_heads or heads, v_dim or dim)]
    return [r(batch, *shape).transpose(1, 2).requires_grad_() for shape in shapes]


@every_dtype
@every_form
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_default_tiles_are_accurate_with_gradients(dtype, form, is_causal):
    inputs = qkv(Tensors(dtype), 150, 150, 64, kv_heads=1)
    ran = check_attention(*inputs, form=form, is_causal=is_causal, enable_gqa=True)
    assert ran.kernels == ALL_THREE
    described = form == "sm_90" and dtype != torch.float32  # Exact fp32 is read in chunks, through pointers.
    assert {isinstance(launch.arguments["k"], DescriptorSpec) for launch in ran.launches} == {described}


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (72, 40), (64, 128)])
def test_matmuls_over_chunks_of_the_head_are_accurate(is_causal, dim, v_dim):
    inputs = qkv(Tensors(), 37, 50, dim, v_dim=v_dim, kv_heads=1, batch=2)
    forced = {**SMALL_TILE, "chunk": 32, "wide": is_causal}
    ran = check_attention(*inputs, form="sm_80", forced=forced, is_causal=is_causal, enable_gqa=True)
    assert [launch.arguments["CHUNK"] for launch in ran.launches] == [32] * 3


def test_fp32_rounded_to_tf32_goes_through_the_copy_engine():
    x = TensorSpec.dense((1, 2, 256, 64), torch.float32)
    arguments = (x, x, x, None, 0.0, True, 0.125, "input")
    (launch,) = make_plan(
        ops.attention_op, arguments, {}, Conditions(named_target("sm_90"), tf32=True)
    ).launches
    assert isinstance(launch.arguments["k"], DescriptorSpec)
    assert (launch.arguments["CHUNK"], launch.arguments["PRECISION"]) == (None, "tf32")


@every_form
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (40, 1), (33, 70), (70, 33), (64, 64)])
def test_unequal_lengths_align_top_left(form, is_causal, queries, keys):
    inputs = qkv(Tensors(torch.bfloat16), queries, keys, 16)
    if keys == 1 or (queries == 1 and is_causal):  # One visible key: the gradients of q and k are zero.
        inputs = [inputs[0].detach(), inputs[1].detach(), inputs[2]]
    assert check_attention(*inputs, form=form, forced=SMALL_TILE, is_causal=is_causal).kernels == ALL_THREE


@pytest.mark.parametrize(("owned", "walked"), [(16, 32), (32, 32), (64, 16)])
def test_the_causal_edge_holds_for_any_pair_of_tiles(owned, walked):
    forced = {"owned": owned, "walked": walked, "warps": 4}
    check_attention(
        *qkv(Tensors(torch.float16), 75, 90, 16, heads=1), form="sm_80", forced=forced, is_causal=True
    )


@every_form
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(1, 1), (8, 24), (40, 40), (33, 7), (96, 96), (128, 128), (192, 128), (256, 256)]
)
def test_any_head_size_to_256(form, dim, v_dim):
    inputs = qkv(Tensors(torch.float16), 20, 35, dim, heads=1, v_dim=v_dim)
    assert set(check_attention(*inputs, form=form, is_causal=True).kernels) == set(ALL_THREE)


@every_form
@pytest.mark.parametrize("queries", [1, 20])
def test_grouped_heads_read_k_and_v_in_place(form, queries):
    r = Tensors(torch.bfloat16)
    inputs = qkv(r, queries, 24, 16, heads=6, kv_heads=2, batch=2)
    ran = check_attention(*inputs, r(2, 6, queries, 24), form=form, enable_gqa=True)
    assert ran.kernels == ALL_THREE
    assert ran.launches[0].programs == (4 if queries == 1 else 12)


@every_dtype
@every_form
@pytest.mark.parametrize("kind", ["boolean", "additive", "lowest"])
def test_padded_batches_and_fully_masked_rows(dtype, form, kind):
    r = Tensors(dtype)
    keep = torch.ones(2, 1, 40, 40, dtype=torch.bool, device=DEVICE).tril()
    keep[0, :, :, :19] = False  # Left padding: 19 rows see nothing, and the rest skip a whole tile.
    fill = -math.inf if kind == "additive" else torch.finfo(dtype).min
    mask = keep if kind == "boolean" else r(2, 1, 40, 40).masked_fill(~keep, fill)
    ran = check_attention(*qkv(r, 40, 40, 16, heads=1, batch=2), mask, form=form, forced=SMALL_TILE)
    assert [name for name in ran.kernels if name != "list_tiles"] == ALL_THREE


@pytest.mark.parametrize("shape", [(20, 35), (1, 35), (2, 1, 1, 35), (1, 3, 20, 35), (3, 20, 1)])
def test_an_additive_mask_broadcasts_and_gets_its_gradient(shape):
    r = Tensors(torch.float16)
    learned = shape[-1] > 1  # A constant on a whole row has no gradient to compare.
    mask = r(*shape, grad=learned, dtype=torch.float32)
    ran = check_attention(*qkv(r, 20, 35, 16, heads=3, batch=2), mask, form="sm_80")
    assert ran.kernels == ALL_THREE


@pytest.mark.parametrize("scale", [-0.3, 1.0])
def test_the_scale_may_be_any_number(scale):
    check_attention(*qkv(Tensors(torch.float16), 20, 20, 16), scale=scale, is_causal=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 16), (7, 16), (7, 8)],
        [(3, 5, 16), (3, 7, 16), (3, 7, 16), (3, 1, 7)],
        [(2, 3, 5, 16), (1, 1, 7, 16), (1, 1, 7, 16)],
        [(2, 3, 5, 16), (7, 16), (7, 16)],
        [(2, 2, 3, 5, 16), (2, 1, 3, 7, 16), (2, 1, 3, 7, 16), (2, 1, 1, 5, 7)],
    ],
    ids=str,
)
def test_batch_dimensions_broadcast(shapes):
    r = Tensors()
    assert check_attention(*(r(*shape, grad=True) for shape in shapes)).kernels == ALL_THREE


@every_form
def test_strided_features_and_a_constant_gradient_are_packed_first(form):
    r = Tensors(torch.float16)
    q, k, v = r(1, 2, 16, 20).mT.requires_grad_(), r(1, 2, 9, 32)[..., ::2], r(1, 2, 9, 16)
    ran = check(lambda *x: sdpa(*x).sum(), q, k, v, form=form, roundings=2 * ROUNDINGS)
    assert [name for name in ran.kernels if name != "map_same"] == ALL_THREE


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_are_accurate(seed):
    pick = random.Random(seed)
    r = Tensors(pick.choice(DTYPES), seed)
    queries, keys, dim = pick.randint(2, 70), pick.randint(2, 70), pick.choice([5, 16, 24, 64])
    inputs = qkv(r, queries, keys, dim, heads=2, kv_heads=pick.choice([1, 2]))
    form, forced = (
        pick.choice(["sm_90", "sm_89", "ascend910b"]),
        {"wide": seed % 2, "limits": {"max_programs": 3}},
    )
    ran = check_attention(*inputs, form=form, forced=forced, is_causal=pick.random() < 0.5, enable_gqa=True)
    assert set(ran.kernels) == set(ALL_THREE)


@every_form
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
@pytest.mark.parametrize("masked", [False, True])
def test_no_queries_or_no_keys(form, queries, keys, masked):
    r = Tensors()
    check_attention(*qkv(r, queries, keys, 16), r(queries, keys) if masked else None, form=form)
    assert flag_gems.stats()["attention_backward"].triton == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_nan_in_a_query_spoils_only_its_row():
    q, k, v = (x.detach() for x in qkv(Tensors(torch.float16), 8, 8, 16, heads=1))
    q[0, 0, 3, 5] = math.nan
    with running_as():
        spoiled = sdpa(q, k, v).isnan()
    assert spoiled[0, 0].sum(1).tolist() == [0, 0, 0, 16, 0, 0, 0, 0]


def dropout_factors(queries, keys, heads, p):
    """With equal scores and an identity for v, the output is the dropout mask itself."""
    zeros = lambda length: torch.zeros(1, heads, length, 16, device=DEVICE)  # noqa: E731
    identity = torch.eye(keys, device=DEVICE).expand(1, heads, -1, -1)
    return (sdpa(zeros(queries), zeros(keys), identity, dropout_p=p) > 0).cpu().double() / (1 - p)


@every_dtype
@every_form
def test_backward_drops_what_forward_dropped(dtype, form):
    inputs = qkv(Tensors(dtype), 40, 50, 16, kv_heads=1)
    with running_as(form):
        torch.manual_seed(3)
        factors = dropout_factors(40, 50, 2, 0.3)
    with running_as(form, **SMALL_TILE) as ran:
        torch.manual_seed(3)
        got = with_gradients(functools.partial(sdpa, dropout_p=0.3, is_causal=True, enable_gqa=True), *inputs)
    assert ran.kernels == ALL_THREE
    reference = functools.partial(by_definition, is_causal=True, enable_gqa=True, factors=factors)
    for ours, wanted in zip(got, with_gradients(reference, *exact(*inputs)), strict=True):
        assert_accurate(ours, wanted, roundings=ROUNDINGS)


def test_dropout_follows_the_generator_and_is_uncorrelated():
    with running_as():
        torch.manual_seed(0)
        first, second = (dropout_factors(256, 256, 2, 0.25) for _ in range(2))
        torch.manual_seed(0)
        assert torch.equal(first, dropout_factors(256, 256, 2, 0.25))
    five_sigma = 5 / math.sqrt(256 * 255)
    noise, other = ((x[0] - 1) * math.sqrt(3) for x in (first, second))  # Mean 0 and variance 1.
    assert abs(noise.mean()) < five_sigma
    neighbours = [(noise[0], noise[1]), (noise[:, 1:], noise[:, :-1]), (noise[..., 1:], noise[..., :-1])]
    for a, b in [*neighbours, (noise, other), (noise.triu(1), noise.mT.triu(1))]:
        assert abs((a * b).mean()) < five_sigma


def test_dropping_everything_gives_zeros():
    with running_as():
        results = with_gradients(functools.partial(sdpa, dropout_p=1.0), *qkv(Tensors(), 5, 5, 16))
    assert not any(x.any() for x in results)


@every_form
def test_backward_gives_the_same_bits_every_time(form):
    inputs = qkv(Tensors(torch.bfloat16), 70, 70, 32, heads=2, kv_heads=1)
    attend = functools.partial(sdpa, is_causal=True, enable_gqa=True)
    with running_as(form) as ran:
        first, second = (with_gradients(attend, *inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert ran.kernels == ALL_THREE * 2


@pytest.mark.parametrize("layout", ["tokens", "contiguous"])
@pytest.mark.parametrize("v_dim", [16, 8])
def test_the_result_has_pytorchs_strides(layout, v_dim):
    inputs = [x.detach() for x in qkv(Tensors(torch.float16), 5, 7, 16, heads=3, batch=2, v_dim=v_dim)]
    inputs = [x.contiguous() for x in inputs] if layout == "contiguous" else inputs
    with running_as():
        got = sdpa(*inputs)
    assert got.stride() == sdpa(*inputs).stride()


def test_a_result_that_pytorch_would_compose_may_be_overwritten():
    q = Tensors()(1, 2, 2, 5, 16, grad=True)  # No fused kernel of PyTorch's takes five dimensions.
    assert check(lambda q: sdpa(q, q, q).mul_(2), q, roundings=ROUNDINGS).kernels == ALL_THREE


def test_memory_is_linear_in_length():
    def allocated(length):
        x = TensorSpec.dense((1, 8, length, 64), torch.bfloat16)
        conditions, options = Conditions(named_target("sm_90")), (0.0, True, 0.125, "input")
        forward = make_plan(ops.attention_op, (x, x, x, None, *options), {}, conditions)
        arguments = (x, x, x, x, None, *forward.outputs, *options, False)
        backward = make_plan(ops.attention_backward_op, arguments, {}, conditions)
        return sum(buffer.nbytes for buffer in forward.buffers + backward.buffers)

    assert allocated(40960) == 10 * allocated(4096)
