"""Attention wastes no matmuls and leaves no multiprocessor idle, by counts. None of this is a timing."""

import heapq
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import DescriptorSpec, TensorSpec
from flag_gems.runtime.tuning_table import Entry
from tests.harness import (
    Tensors,
    assert_accurate,
    counting_multiply_adds,
    every_dtype,
    every_form,
    exact,
    interpreter_only,
    running_as,
    with_gradients,
)
from tests.ops.test_attention import ALL_THREE, ROUNDINGS, SMALL_TILE, by_definition, check_attention, qkv
from tests.ops.test_attention_options import by_definition as with_options
from tests.ops.test_attention_varlen import one_by_one, packed, tokens

HOPPER = Conditions(named_target("sm_90"))


def backward_plan(batch, length=2048, heads=32, kv_heads=8, dim=128, conditions=HOPPER):
    q, kv = (TensorSpec.dense((batch, count, length, dim), torch.bfloat16) for count in (heads, kv_heads))
    rows, seed = TensorSpec.dense((1, *q.shape[:3]), torch.float32), TensorSpec.dense((0,), torch.int64)
    args = q, q, kv, kv, None, q, rows, seed, 0.0, True, 0.1, "input", False
    return make_plan(OPS["attention_backward"], args, {}, conditions)


@interpreter_only
@pytest.mark.parametrize(("dim", "matmuls"), [(80, 7), (96, 7), (192, 8), (256, 8)])
def test_matmuls_cover_only_the_features_that_are_there(dim, matmuls):
    inputs = qkv(Tensors(torch.bfloat16), 128, 128, dim, heads=1)
    with running_as("sm_90") as ran, counting_multiply_adds() as counts:
        out = F.scaled_dot_product_attention(*inputs)
        assert sum(counts) == 2 * 128 * 128 * dim
        counts.clear()
        out.backward(torch.ones_like(out))
    # A matmul whose result no store needs is not compiled, but the interpreter runs it.
    unused = sum(launch.arguments.get("grad_k", 0) is None for launch in ran.launches)
    assert sum(counts) == (matmuls + unused) * 128 * 128 * dim


def busy_share(launch, length, processors):
    """Programs start in order, each on the first multiprocessor to be free, and cost their steps."""
    given = launch.arguments
    tiles, own_heads = length // given["BLOCK_K"], given["group"] // given["shares"]
    heads, free = launch.programs // tiles, [0] * processors
    for first in range(0, heads, given["swizzle"]):
        for tile in range(tiles):
            for _ in range(min(given["swizzle"], heads - first)):
                heapq.heapreplace(free, free[0] + (tiles - tile) * own_heads)
    return sum(free) / (max(free) * processors)


@pytest.mark.parametrize("batch", [1, 2, 4, 8])
def test_llamas_keys_keep_an_h100_busy(batch):
    plan = backward_plan(batch, conditions=replace(HOPPER, forced={"specialised": False}))
    (launch,) = (x for x in plan.launches if x.kernel.fn.__name__ == "attention_grad_kv")
    assert busy_share(launch, 2048, HOPPER.target.processors) >= 0.9


@every_form
@pytest.mark.parametrize(
    ("forced", "more"),
    [({"shares": 2}, 2), ({"shares": 4, "apart": True}, 3)],
    ids=["shares", "apart"],
)
def test_each_way_to_share_backward_is_accurate(form, forced, more):
    inputs = qkv(Tensors(torch.float16), 70, 45, 32, heads=8, kv_heads=2, batch=2)
    ran = check_attention(*inputs, form=form, forced=SMALL_TILE | forced, is_causal=True, enable_gqa=True)
    assert ran.kernels[:3] == ALL_THREE and len(ran.kernels) == 3 + more


def test_a_table_that_names_a_field_which_is_gone_holds_only_where_that_was_off():
    choice = backward_plan(4, conditions=Conditions(named_target("sm_80"))).choice
    off, on = (Entry(asdict(choice.variant) | {"atomics": value}, 1, 2) for value in (False, True))
    assert off.match(choice.candidates()) == choice.variant
    assert on.match(choice.candidates()) is None


@pytest.mark.parametrize("dim", [16, 80])
def test_packed_keys_load_through_the_copy_engine_and_ignore_their_neighbours(dim):
    lengths, clean = [21, 7, 40], [*range(21), *range(28, 68)]
    inputs = tokens(Tensors(torch.bfloat16), lengths, lengths, dim=dim)
    wanted = with_gradients(lambda *x: one_by_one(lengths, lengths, *x), *exact(*inputs))
    for x in inputs:
        x.detach()[21:28] = torch.nan
    with running_as("sm_90", **SMALL_TILE) as ran:
        got = with_gradients(lambda *x: packed(lengths, lengths, *x), *inputs)
    assert all(isinstance(launch.arguments["k"], DescriptorSpec) for launch in ran.launches[1:])
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours[clean], theirs[clean], roundings=ROUNDINGS)


@every_dtype
@pytest.mark.parametrize("cache", ["concatenated", "sliced", "masked"])
def test_one_plan_serves_a_whole_generation(dtype, cache):
    r = Tensors(dtype)
    q, k, v, visible = r(2, 4, 1, 16), r(2, 2, 300, 16), r(2, 2, 300, 16), r(2, 1, 1, 300) > -1
    with running_as("sm_90", limits={"processors": 6}) as ran:
        for length in (5, 6, 7, 64, 129, 300):
            held = [x[:, :, :length] for x in (k, v)]
            held = [x.contiguous() for x in held] if cache == "concatenated" else held
            mask = visible[..., :length].contiguous() if cache == "masked" else None
            got = F.scaled_dot_product_attention(q, *held, mask, enable_gqa=True)
            wanted = by_definition(*exact(q, *held, mask), enable_gqa=True)
            assert_accurate(got, wanted, roundings=ROUNDINGS)
    _first, *rest = (x for x in ran.launches if x.kernel.fn.__name__ == "attention")
    assert len(rest) == 5 and all(launch is rest[0] for launch in rest)


def test_a_window_follows_the_length_in_one_plan():
    r = Tensors(torch.bfloat16)
    q, k, v = r(1, 4, 1, 16), r(1, 2, 90, 16), r(1, 2, 90, 16)
    with running_as("sm_90", limits={"processors": 2}) as ran:
        for length in (3, 4, 20, 21, 90):
            inputs, options = (
                (q, k[:, :, :length], v[:, :, :length]),
                {"window": (19, 0), "q_offset": length - 1},
            )
            got = flag_gems.attention(*inputs, **options)
            assert_accurate(got, with_options(*exact(*inputs), **options), roundings=ROUNDINGS)
    _first, *rest = (x for x in ran.launches if x.kernel.fn.__name__ == "attention")
    assert all(launch is rest[0] for launch in rest)
