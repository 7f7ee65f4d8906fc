"""Paged caches whose unused slots hold NaN, as a server calls them, and FP8's real sums."""

import pytest
import torch

import flag_gems
from tests.device.scenario import (
    HAS_DEVICE,
    assert_as_accurate,
    assert_ran,
    assert_within,
    normal,
    size,
    written_out_attention,
)
from tests.harness import DEVICE

FP8 = torch.float8_e4m3fn
every_cache = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])


class Pages:
    def __init__(self, sequences, longest, page, dtype):
        count = -(-longest // page)
        self.table = torch.randperm(sequences * count).view(sequences, count).int().to(DEVICE)
        self.page, self.dtype, self.scale = page, dtype, torch.tensor(0.02, device=DEVICE)

    def cache(self, *shape):
        cache = torch.empty(self.table.numel(), self.page, *shape, dtype=self.dtype, device=DEVICE)
        cache.view(torch.uint8).fill_(255)
        return cache

    def slots(self, lengths):
        every = self.table.long()[..., None] * self.page + torch.arange(self.page, device=DEVICE)
        return torch.cat([row.flatten()[:length] for row, length in zip(every, lengths, strict=True)])

    def check(self, ours, q, keys, values):
        """For one sequence, with its heads first."""
        if self.dtype == FP8:
            keys, values = ((x.float() / self.scale).to(FP8).float() * self.scale for x in (keys, values))
        stock, exact = (
            written_out_attention(q[:, None].to(dtype), keys.to(dtype), values.to(dtype))[:, 0]
            for dtype in (torch.bfloat16, torch.float64)
        )
        assert_as_accurate(ours, stock, exact, 4e-3)


@every_cache
def test_paged_decoding_follows_new_lengths_in_a_graph(dtype):
    heads, groups, head = size((32, 8, 128), (4, 2, 32))
    turns = size([[1, 17, 4100, 1024, 333], [4000, 1, 16, 2049, 15]], [[1, 40], [17, 2]])
    count, longest = len(turns[0]), max(turns[0])
    pages = Pages(count, longest, 16, dtype)
    k, v, q = pages.cache(groups, head), pages.cache(groups, head), normal(count, heads, head)
    starts, used = torch.arange(count + 1).int().to(DEVICE), torch.ones(count).int().to(DEVICE)
    scales = {"k_descale": pages.scale, "v_descale": pages.scale} if dtype == FP8 else {}

    def attend():
        return flag_gems.flash_attn_varlen_func(
            q, k, v, 1, starts, longest, seqused_k=used, block_table=pages.table, causal=True, **scales
        )

    if HAS_DEVICE:
        attend()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = attend()
    for lengths in turns:
        keys, values = ([normal(length, groups, head) for length in lengths] for _ in "kv")
        for cache in (k, v):
            cache.view(torch.uint8).fill_(255)
        encoding = ("fp8", *scales.values()) if scales else ()
        flag_gems.reshape_and_cache_flash(
            torch.cat(keys), torch.cat(values), k, v, pages.slots(lengths), *encoding
        )
        used.copy_(torch.tensor(lengths))
        ours = attend()
        for i in range(count):
            pages.check(ours[i], q[i], keys[i].transpose(0, 1), values[i].transpose(0, 1))
        if HAS_DEVICE:
            graph.replay()
            assert torch.equal(replayed, ours)
    assert_ran("attention", "reshape_and_cache")


@every_cache
def test_latent_attention_at_deepseeks_size(dtype):
    heads, lengths = size((128, [1, 65, 2500, 640]), (4, [1, 20]))
    count, pages = len(lengths), Pages(len(lengths), max(lengths), 64, dtype)
    cache, latents, q = pages.cache(576), normal(sum(lengths), 576), normal(count, 1, heads, 576)
    encoding, scale = (("fp8", pages.scale), {"descale": pages.scale}) if dtype == FP8 else ((), {})
    flag_gems.concat_and_cache_mla(latents[:, :512], latents[:, 512:], cache, pages.slots(lengths), *encoding)
    used = torch.tensor(lengths).int().to(DEVICE)
    ours = flag_gems.flash_mla(
        q, pages.table, cache, None, 64, count, 1, used, heads, 1, 576, 512, True, **scale
    )
    for i, x in enumerate(latents.split(lengths)):
        pages.check(ours[i, 0], q[i, 0], x[None], x[None, :, :512])
    assert_ran("latent_attention")


@pytest.mark.parametrize(
    ("dtype", "scalings"), [(FP8, ("row", "row")), (FP8, ("group", "block")), (torch.int8, ("row", "row"))]
)
def test_quantised_matmuls_sum_as_exactly_as_their_result_is_stored(dtype, scalings):
    m, k, n = size((1000, 4096, 1536), (20, 256, 128))
    x = normal(m, k)
    a, a_scales = flag_gems.quantize(x, dtype, scalings[0])
    b, b_scales = flag_gems.quantize(normal(n, k, std=0.05), dtype, scalings[1])

    def dequantised(values, scales):
        for dim in (0, 1):
            scales = scales.repeat_interleave(values.shape[dim] // scales.shape[dim], dim)
        return values.double() * scales

    assert_within(0.04, dequantised(a, a_scales), x)
    exact = dequantised(a, a_scales) @ dequantised(b, b_scales).T
    assert_within(4e-3, flag_gems.quantized_mm(a, b.T, a_scales, b_scales.T), exact)
    assert_ran("quantize")
