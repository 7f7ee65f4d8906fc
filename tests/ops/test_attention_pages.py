"""The variants that read a paged cache through TMA, or widen it first. Only a tuning table chooses them."""

import math
from dataclasses import asdict

import pytest
import torch

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import DescriptorSpec
from flag_gems.runtime.tuning_table import Entry
from tests.harness import Tensors, assert_accurate, exact, running_as
from tests.ops.test_attention import ROUNDINGS
from tests.ops.test_attention_varlen import CHECK, indices, into_pages, one_by_one, paged, tokens

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def check_paged(queries, keys, dtype, stored, page, forced, dim=16, heads=4, **options):
    """Rows that no sequence holds are NaN, and the table's unused entries name no page."""
    q, k, v = tokens(Tensors(dtype), queries, keys, heads=heads, kv_heads=2, dim=dim, grad=False)
    k, v = (x.to(stored or dtype).to(dtype) for x in (k, v))
    *caches, table = into_pages(keys, k, v, page)
    for row, length in zip(table, keys, strict=True):
        row[math.ceil(length / page) :] = 2**30
    descales, factor = ({"k_descale": 0.5, "v_descale": 0.5}, 0.5) if stored else ({}, 1)
    caches = [x.to(stored or dtype) for x in caches]
    with running_as("sm_90", **forced) as ran:
        got = paged(queries, keys, q, *caches, table, return_softmax_lse=True, **descales, **options)
    wanted = one_by_one(queries, keys, *exact(q, k * factor, v * factor), return_lse=True, **options)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs, roundings=ROUNDINGS, dtype=dtype)
    return ran


@pytest.mark.parametrize(
    ("dtype", "stored", "heads", "options"),
    [
        (torch.bfloat16, None, 4, {"causal": True}),
        (torch.float16, None, 2, {"window_size": (21, 0)}),
        (torch.bfloat16, E5M2, 4, {}),
    ],
)
def test_a_tile_within_a_page_is_read_through_tma(dtype, stored, heads, options):
    forced = {"tma": True, "owned": 32, "walked": 16}
    ran = check_paged([1, 19, 0, 2], [70, 32, 4, 2], dtype, stored, 32, forced, 48, heads, **options)
    assert isinstance(ran.launches[1].arguments["v"], DescriptorSpec)


@pytest.mark.parametrize(("dtype", "stored"), [(torch.bfloat16, E4M3), (torch.float16, E5M2)])
def test_widening_first_is_accurate(dtype, stored):
    ran = check_paged([1, 1], [150, 9], dtype, stored, 16, {"widens_first": True}, causal=True)
    assert ran.launches[1].arguments["pages_WIDENS_FIRST"]


def test_a_latent_fp8_cache_gives_the_same_bits_through_tma_and_widened_first():
    r, keys = Tensors(torch.bfloat16), [100, 3]
    latents = r(sum(keys), 1, 80)
    cache, _, table = into_pages(keys, latents, latents, 64)
    args = r(2, 1, 5, 80), table, cache.to(E4M3), None, 64, 2, 1, indices(keys), 5, 1, 80, 64, True
    results = []
    for is_on in (False, True):
        with running_as("sm_90", walked=32, tma=is_on, widens_first=is_on) as ran:
            results.append(flag_gems.flash_mla(*args))
        assert isinstance(ran.launches[1].arguments["k_tail"], DescriptorSpec) == is_on
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("stored", "dim"), [(None, 80), (E4M3, 16)])
def test_a_prompt_may_read_a_packed_copy_of_its_pages(stored, dim, monkeypatch):
    monkeypatch.setattr("flag_gems.ops.attention.pages._LEAST_READERS", 16)
    forced = {"copies_pages": True, "tma": True, "owned": 32, "walked": 32}
    ran = check_paged([35, 0, 2, 3], [70, 9, 0, 41], torch.bfloat16, stored, 5, forced, dim, causal=True)
    assert ran.kernels == [CHECK, "copy_pages", "attention"]
    assert isinstance(ran.launches[2].arguments["k"], DescriptorSpec)


def plan(op, label, **forced):
    (case,) = (case for case in OPS[op].cases(torch.bfloat16) if case.label == label)
    return make_plan(OPS[op], case.args, {}, Conditions(named_target("sm_90"), forced=forced))


@pytest.mark.parametrize(
    ("op", "label", "offered"),
    [
        ("varlen_attention", "paged prompt", {"copies_pages", "tma"}),
        ("varlen_attention", "paged decoding batch", set()),
        ("fp8_attention", "paged decoding batch", {"widens_first"}),
        ("latent_attention", "deepseek fp8", {"tma", "widens_first"}),
    ],
)
def test_they_are_offered_to_the_tuner_and_no_older_entry_names_one(op, label, offered):
    choice, fields = plan(op, label).choice, {"tma", "widens_first", "copies_pages"}
    assert {name for x in choice.candidates() for name in fields if getattr(x, name)} == offered
    older = {name: x for name, x in asdict(choice.variant).items() if name not in fields - {"tma"}}
    assert Entry(older, 1, 2).match(choice.candidates()) == choice.variant
    assert not any(getattr(choice.variant, name) for name in fields)


def test_a_tile_that_spans_pages_takes_no_tma_and_decoding_no_copy():
    with pytest.raises(Decline, match="TMA cannot address"):
        plan("varlen_attention", "paged prompt", tma=True)
    with pytest.raises(Decline, match="not copied"):
        plan("varlen_attention", "paged decoding batch", copies_pages=True)
