"""FP8 and latent caches, called as vLLM's plug-in calls them."""

import math

import pytest
import torch

import flag_gems
from flag_gems.ops.catalog import OPS
from tests.harness import DEVICE, Tensors, assert_accurate, every_dtype, exact, interpreter_only, running_as
from tests.ops.test_attention import ROUNDINGS
from tests.ops.test_attention_varlen import CHECK, indices, into_pages, one_by_one, paged, tokens

FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
FORMATS |= {"fp8e4m3": torch.float8_e4m3fn, "fp8e5m2": torch.float8_e5m2}
every_fp8 = pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])


def scalar(value):
    return torch.tensor(value, device=DEVICE)


def nearest(x, stored):
    """By a search of all the format's values, in fp64. A tie goes to the even one."""
    values = torch.arange(128, dtype=torch.uint8).view(stored).double()
    values = values[values.isfinite()]
    gaps = (x.cpu().abs().clamp(max=values[-1])[..., None] - values).abs()
    is_best = gaps == gaps.amin(-1, keepdim=True)
    best = (is_best * (2 - torch.arange(len(values)) % 2)).argmax(-1)
    return values[best] * x.cpu().sign().where(~x.cpu().isnan(), math.nan)


@every_dtype
@pytest.mark.parametrize("name", FORMATS)
def test_an_fp8_cache_holds_the_nearest_value_over_its_scale(dtype, name):
    r, slots = Tensors(dtype), [9, -1, 2, 4]
    key, value = r(4, 3, 32, scale=30), r(4, 3, 16, scale=0.01)
    key[0, 0, :4] = scalar([math.inf, -6e4, math.nan, 0.0])
    scales = scalar(0.125), scalar([0.5, 2.0, 0.25])
    caches = [torch.zeros(3, 4, 3, dim, dtype=torch.uint8, device=DEVICE) for dim in (32, 16)]
    by_pytorch = [cache.clone().view(FORMATS[name]) for cache in caches]
    with running_as("sm_90") as ran:
        flag_gems.reshape_and_cache_flash(key, value, *caches, indices(slots).long(), name, *scales)
    assert ran.kernels == ["cache_tokens"] and caches[0]._version == 1
    OPS["reshape_and_cache"].reference(
        key, value, *by_pytorch, indices(slots), *(x.expand(3) for x in scales)
    )
    for cache, other, new, scale in zip(caches, by_pytorch, (key, value), scales, strict=True):
        wanted = torch.zeros(12, *new.shape[1:], dtype=torch.float64)
        wanted[[9, 2, 4]] = nearest(new[[0, 2, 3]].double() / scale.view(-1, 1), FORMATS[name])
        for got in (cache.view(FORMATS[name]), other):
            torch.testing.assert_close(
                got.cpu().double().flatten(0, 1), wanted, rtol=0, atol=0, equal_nan=True
            )


def descaled(x, descale, lengths):
    return x.cpu().double() * descale.cpu().double().repeat_interleave(torch.tensor(lengths), 0)[..., None]


@every_dtype
@every_fp8
@pytest.mark.parametrize(
    ("queries", "options"), [([1, 1], {}), ([19, 2], {"softcap": 4.0, "window_size": (30, 0)})]
)
def test_paged_attention_reads_an_fp8_cache(dtype, stored, queries, options):
    r, keys = Tensors(dtype), [600, 9]
    q, k, v = tokens(r, queries, keys, heads=4, kv_heads=2, grad=False)
    k, v = ((x * 8).to(stored) for x in (k, v))
    *caches, table = into_pages(keys, k.float(), v.float(), 16)
    of_k, of_v = scalar([[0.1, 0.2], [0.15, 0.05]]), scalar(0.3).expand(2, 2)
    descales = {"q_descale": scalar(7.0).expand(2, 2), "k_descale": of_k, "v_descale": of_v}
    out = torch.full_like(q, math.nan)
    with running_as("sm_90", walked=128) as ran:
        paged(
            queries,
            keys,
            q,
            *(x.to(stored) for x in caches),
            table,
            causal=True,
            out=out,
            **descales,
            **options,
        )
    assert ran.kernels[:2] == [CHECK, "attention"] and ran.launches[1].arguments["k"].dtype == stored
    inputs = *exact(q), descaled(k, of_k, keys), descaled(v, of_v, keys)
    assert_accurate(out, one_by_one(queries, keys, *inputs, causal=True, **options)[0], roundings=ROUNDINGS)


def test_fp8_queries_have_a_descale_too():
    keys, stored = [40], torch.float8_e4m3fn
    q, k, v = (x.to(stored) for x in tokens(Tensors(), [3], keys, grad=False))
    *caches, table = into_pages(keys, k.float(), v.float(), 16)
    with running_as("sm_90"):
        got = paged(
            [3], keys, q, *(x.to(stored) for x in caches), table, q_descale=scalar(0.5), v_descale=2.0
        )
    wanted = one_by_one([3], keys, *(x.cpu().double() * by for x, by in ((q, 0.5), (k, 1), (v, 2))))[0]
    assert got.dtype == torch.bfloat16
    assert_accurate(got, wanted, roundings=ROUNDINGS)


def test_an_fp8_cache_halves_what_decoding_reads():
    def cache_bytes(op):
        (case,) = (x for x in OPS[op].cases(torch.bfloat16) if x.label == "paged decoding batch")
        return sum(x.nbytes for x in case.args[1:3])

    assert cache_bytes("varlen_attention") == 2 * cache_bytes("fp8_attention")


def test_a_cache_of_bytes_and_wrong_scales_are_named():
    q, k, v = tokens(Tensors(), [1], [4], grad=False)
    cache, _, table = into_pages([4], k, v, 4)
    with pytest.raises(ValueError, match="must be viewed as float8_e4m3fn"):
        paged([1], [4], q, *[cache.to(torch.uint8)] * 2, table)
    narrow = [cache.to(torch.float8_e5m2)] * 2
    with pytest.raises(ValueError, match=r"k_descale has shape \(3,\); it must broadcast to \(1, 1\)"):
        paged([1], [4], q, *narrow, table, k_descale=scalar([1.0] * 3))
    with pytest.raises(ValueError, match="must be positive and finite"):
        flag_gems.reshape_and_cache_flash(k, v, *narrow, indices([0]), "fp8_e5m2", 0.0, 1.0)


def latent_cache(latents, rotated, keys, page, kind="auto", scale=None):
    width = -(-max(keys) // page)
    table = indices(range(len(keys) * width)).flip(0).view(len(keys), width)
    places = [(n, token) for n, length in enumerate(keys) for token in range(length)]
    slots = indices([int(table[n, token // page]) * page + token % page for n, token in places])
    shape, fill = (
        (table.numel(), page, latents.shape[1] + rotated.shape[1]),
        math.nan if kind == "auto" else 255,
    )
    cache = torch.full(shape, fill, dtype=latents.dtype if kind == "auto" else torch.uint8, device=DEVICE)
    flag_gems.concat_and_cache_mla(latents, rotated, cache, slots.long(), kind, scale)
    return cache, table, slots


@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "dim", "v_dim", "keys"),
    [
        (torch.bfloat16, 16, 1, 576, 512, [70, 3]),
        (torch.float16, 40, 2, 80, 64, [600, 2]),
        (torch.float32, 40, 2, 80, 64, [90, 2]),
        (torch.bfloat16, 3, 3, 64, 40, [20, 33]),
    ],
)
def test_latent_attention_reads_what_was_cached(dtype, heads, queries, dim, v_dim, keys):
    r = Tensors(dtype)
    q, latents, rotated = r(2, queries, heads, dim), r(sum(keys), v_dim), r(sum(keys), dim - v_dim)
    with running_as("sm_90") as ran:
        cache, table, _ = latent_cache(latents, rotated, keys, 16)
        given = q[:, 0] if queries == 1 else q
        got = flag_gems.flash_mla(
            given,
            table,
            cache.unsqueeze(2),
            None,
            16,
            2,
            queries,
            indices(keys),
            heads,
            None,
            dim,
            v_dim,
            True,
        )
    assert ran.kernels[:3] == ["cache_tokens", CHECK, "attention"]
    assert (ran.launches[2].arguments["v"] is None) == (v_dim != 40)
    k, v = torch.cat([latents, rotated], 1)[:, None], latents[:, None]
    (wanted,) = one_by_one([queries] * 2, keys, *exact(q.flatten(0, 1), k, v), causal=True)
    assert_accurate(got, wanted.view(2, queries, heads, v_dim), roundings=ROUNDINGS)


def test_many_shares_of_a_long_latent_cache_are_merged_block_by_block():
    r = Tensors(torch.bfloat16)
    q, cache = r(1, 1, 2, 576), r(70, 64, 1, 576)
    sizes = None, 64, 1, 1, indices([4400]), 2, 1, 576, 512, True
    with running_as("sm_90", walked=256) as ran:
        got = flag_gems.flash_mla(q, indices([range(70)]), cache, *sizes)
    assert (ran.launches[-1].arguments["splits"], ran.launches[-1].programs) == (17, 2 * 2)
    k = cache.flatten(0, 1)[:4400]
    assert_accurate(got[0], one_by_one([1], [4400], *exact(q[0], k, k[..., :512]))[0], roundings=ROUNDINGS)


def test_deepseeks_latents_in_fp32_are_left_to_pytorch():
    r = Tensors()
    q, cache = r(1, 1, 2, 576), r(1, 8, 1, 576)
    with running_as(strict=False) as ran:
        got = flag_gems.flash_mla(q, indices([[0]]), cache, 8, 8, 1, 1, indices([5]), 2, 1, 576, 512, True)
    assert "attention" not in ran.kernels and flag_gems.stats()["latent_attention"].reasons
    assert_accurate(got[0], one_by_one([1], [5], *exact(q[0], cache[0, :5], cache[0, :5, :, :512]))[0])


def test_the_latent_cache_may_be_fp8():
    r, keys = Tensors(torch.bfloat16), [35]
    q, latents, rotated = r(1, 1, 4, 48), r(35, 32), r(35, 16)
    with running_as("sm_90"):
        cache, table, _ = latent_cache(latents, rotated, keys, 8, "fp8", scalar([0.0625]))
        sizes = None, 8, 1, 1, indices(keys), 4, 1, 48, 32, True
        got = flag_gems.flash_mla(
            q, table, cache.view(FORMATS["fp8"]), *sizes, softmax_scale=0.2, descale=0.0625
        )
    k = nearest(torch.cat([latents, rotated], 1).double() * 16, FORMATS["fp8"])[:, None] / 16
    (wanted,) = one_by_one([1], keys, q[0].cpu().double() * 0.2 * math.sqrt(48), k, k[..., :32])
    assert_accurate(got[0], wanted, roundings=ROUNDINGS)


@interpreter_only
def test_latent_attention_refuses_bad_lengths_blocks_and_shapes():
    r = Tensors()
    q, cache = r(1, 1, 2, 48), r(2, 8, 1, 48)

    def attend(table, length, block_size=8):
        flag_gems.flash_mla(
            q, indices([table]), cache, 16, block_size, 1, 1, indices([length]), 2, 1, 48, 32, True
        )

    with running_as():
        with pytest.raises(IndexError, match="do not fit its block_table"):
            attend([0, 1], 17)
        with pytest.raises(IndexError, match="a block outside the cache"):
            attend([0, 2], 9)
        with pytest.raises(ValueError, match=r"blocked_k \(blocks, 4, 1, 48\)"):
            attend([0, 1], 5, block_size=4)
        with pytest.raises(IndexError, match="past the end of the cache"):
            flag_gems.concat_and_cache_mla(r(1, 32), r(1, 16), cache[:, :, 0], indices([16]), "auto", None)
        with pytest.raises(ValueError, match="features of both"):
            flag_gems.concat_and_cache_mla(r(1, 32), r(1, 8), cache[:, :, 0], indices([0]), "auto", None)


def test_steps_on_these_caches_compile_whole():
    def step(q, new, cache, latent_cache):
        scale, table, lengths = q.new_full((), 0.5, dtype=torch.float32), indices([[0]]), indices([1])
        flag_gems.reshape_and_cache_flash(new, -new, cache[0], cache[1], indices([0]), "fp8", scale, scale)
        k, v = cache.view(FORMATS["fp8"])
        out = flag_gems.flash_attn_varlen_func(
            q,
            k,
            v,
            1,
            indices([0, 1]),
            1,
            seqused_k=lengths,
            block_table=table,
            k_descale=scale,
            v_descale=scale,
        )
        flag_gems.concat_and_cache_mla(new[:, 0, :32], new[:, 0, 32:], latent_cache, indices([0]))
        return out, flag_gems.flash_mla(q, table, latent_cache, None, 4, 1, 1, lengths, 2, 1, 48, 32, True)

    r = Tensors(torch.float16)
    q, new = r(1, 2, 48), r(1, 1, 48)
    results = []
    torch.compiler.reset()
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        caches = torch.zeros(2, 1, 4, 1, 48, dtype=torch.uint8, device=DEVICE), q.new_zeros(1, 4, 48)
        with running_as() as ran:
            results.append([*function(q, new, *caches), *caches])
        assert ran.kernels == ["cache_tokens", CHECK, "attention"] * 2
    assert all(map(torch.equal, *results))
