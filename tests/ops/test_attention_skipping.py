"""Attention skips every tile that a boolean mask or segments empty, in both passes."""

import random

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.ops.attention.programmable_ops import programmable_op
from tests.harness import (
    DEVICE,
    Tensors,
    check,
    counting_multiply_adds,
    every_form,
    interpreter_only,
    running_as,
    with_gradients,
)

SMALL = {"owned": 16, "walked": 16}


def qkv(queries, keys, dtype=torch.bfloat16, batch=2, heads=4, kv_heads=2):
    r = Tensors(dtype)
    return r(batch, heads, queries, 16, grad=True), *(r(batch, kv_heads, keys, 16, grad=True) for _ in "kv")


def by_segments(q, k, v, of_queries, of_keys, left=None, right=0):
    options = left, right, k.shape[2] - q.shape[2], None, 0.25, None, None, "tokens"
    return programmable_op(q, k, v, None, None, None, *options, of_queries, of_keys)[0]


def masked(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def square(of_queries, of_keys, left, right):
    keys = of_keys.shape[1]
    lead = torch.arange(keys) - torch.arange(keys - of_queries.shape[1], keys)[:, None]
    seen = (lead >= -(keys if left is None else left)) & (lead <= (keys if right is None else right))
    own = of_queries.cpu()[:, None, :, None]
    return seen & (own == of_keys.cpu()[:, None, None, :]) & (own >= 0)


@pytest.mark.parametrize("seed", range(8))
def test_documents_and_padding_give_what_their_mask_gives(seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    keys = pick.randint(20, 70)
    queries, left, right = (
        pick.choice([keys, keys, 18, 3]),
        pick.choice([None, 21]),
        pick.choice([0, 0, None]),
    )
    ids = (torch.rand(2, keys, generator=generator) < 0.05).cumsum(1).int()
    of_queries, of_keys = ids[:, -queries:].clone(), ids.clone()
    start = pick.randrange(keys)
    of_keys[0, start : start + 25], of_queries[1, :2] = -1, -1
    mask, segments = square(of_queries, of_keys, left, right), (of_queries.to(DEVICE), of_keys.to(DEVICE))
    ran = check(
        lambda *tensors: by_segments(*tensors, *segments, left, right),
        *qkv(queries, keys, [torch.bfloat16, torch.float32][seed % 2]),
        reference=lambda *tensors: masked(*tensors, mask),
        roundings=4,
        form=["sm_90", "sm_80"][seed // 4],
        **SMALL,
    )
    assert ran.kernels.count("list_tiles") == (3 if queries > 16 else 0)


@every_form
@pytest.mark.parametrize("shape", [(2, 4, 40, 56), (1, 1, 40, 56), (2, 1, 1, 56), (4, 40, 1)], ids=str)
def test_any_boolean_mask_is_listed(form, shape):
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand([-(-size // 16) if size > 4 else size for size in shape], generator=generator) < 0.6
    mask = mask.repeat_interleave(16, -1).repeat_interleave(16, -2)[..., : shape[-2], : shape[-1]]
    mask[..., -5:] &= torch.rand(mask[..., -5:].shape, generator=generator) < 0.7
    ran = check(masked, *qkv(40, 56), mask.to(DEVICE), roundings=4, form=form, **SMALL)
    assert ran.kernels.count("list_tiles") == 3


def test_shares_of_the_keys_run_along_the_list():
    mask = (torch.arange(1100) // 100 % 3 == 1).expand(20, -1).to(DEVICE)
    q, k, v = (x.detach() for x in qkv(20, 1100, batch=1, heads=1, kv_heads=1))
    assert check(masked, q, k, v, mask, roundings=4, form="sm_90").kernels == [
        "list_tiles",
        "attention",
        "attention_merge",
    ]


def multiply_adds(function, *inputs, form="sm_90", **forced):
    with running_as(form, **forced), counting_multiply_adds() as counts:
        with_gradients(function, *inputs)
    return sum(counts)


@interpreter_only
def test_the_work_is_that_of_the_tiles_that_a_mask_leaves():
    tiles = torch.tensor([[1, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 0], [0, 1, 1, 0]]).bool()
    mask = tiles.repeat_interleave(16, 0).repeat_interleave(16, 1)
    inputs = qkv(64, 64, batch=1, heads=1, kv_heads=1)
    # Two matmuls forward, three for q's gradient and four for those of k and v.
    assert multiply_adds(masked, *inputs, mask, **SMALL) == 7 * 9 * 16**3


@interpreter_only
def test_eight_documents_cost_what_packed_attention_does():
    """On Hopper's own tiles, at a training length."""
    q, k, v = qkv(2048, 2048, batch=1, heads=1, kv_heads=1)
    ids, starts = (torch.arange(2048) // 256).int()[None], torch.arange(0, 2049, 256).int()

    def packed(*tensors):
        q, k, v = (x[0].transpose(0, 1) for x in tensors)
        return flag_gems.flash_attn_varlen_func(q, k, v, 256, starts, 256, starts, causal=True)

    documents = multiply_adds(by_segments, q, k, v, ids, ids)
    one = multiply_adds(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v)
    assert documents < 0.2 * one and documents <= 1.05 * multiply_adds(packed, q, k, v)
