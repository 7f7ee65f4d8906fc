"""Packed sequences, the paged cache, and decoding on it."""

import functools
import itertools
import math
import random
import runpy
from pathlib import Path

import numpy
import pytest
import torch

import flag_gems
from tests.harness import (
    DEVICE,
    DTYPES,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    exact,
    interpreter_only,
    running_as,
)
from tests.ops.test_attention import ALL_THREE, ROUNDINGS, SMALL_TILE
from tests.ops.test_attention_options import NO_ATEN, SPLIT, by_definition, per_head

CHECK = "check_sequences"
EXAMPLE = Path(__file__).parents[2] / "examples/paged_decoder.py"


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def starts(lengths, first=0):
    return indices([*itertools.accumulate(lengths, initial=first)])


def one_by_one(queries, keys, q, k, v, slopes=None, sinks=None, *, window_size=None, **options):
    results = []
    for n, parts in enumerate(zip(q.split(queries), k.split(keys), v.split(keys), strict=True)):
        own = slopes[n] if slopes is not None and slopes.ndim == 2 else slopes
        batch = (x.transpose(0, 1)[None] for x in parts)
        out = by_definition(*batch, own, sinks, window=window_size, q_offset=keys[n] - queries[n], **options)
        results.append(out if isinstance(out, tuple) else (out,))
    out, *lse = (torch.cat(parts, 2)[0] for parts in zip(*results, strict=True))
    return (out.transpose(0, 1), *lse)


def packed(queries, keys, q, k, v, slopes=None, sinks=None, *, return_lse=False, **options):
    lengths = (max(queries), starts(queries), max(keys), starts(keys))
    options |= {"alibi_slopes": slopes, "s_aux": sinks, "return_softmax_lse": return_lse}
    return flag_gems.flash_attn_varlen_func(q, k, v, *lengths, **options)


def check_packed(queries, keys, *inputs, form="sm_90", forced=SMALL_TILE, **options):
    function, reference = (functools.partial(f, queries, keys, **options) for f in (packed, one_by_one))
    return check(function, *inputs, reference=reference, roundings=ROUNDINGS, form=form, **forced)


def tokens(r, queries, keys, heads=2, kv_heads=1, dim=16, grad=True):
    return [
        r(sum(n), count, dim, grad=grad)
        for n, count in ((queries, heads), (keys, kv_heads), (keys, kv_heads))
    ]


@every_dtype
def test_packed_sequences_have_gradients_with_every_option(dtype):
    r, queries, keys = Tensors(dtype), [33, 0, 5, 20], [33, 7, 40, 20]
    inputs = (*tokens(r, queries, keys), per_head(r, 2), r(2, grad=True))
    options = {"causal": True, "window_size": (18, -1), "softcap": 3.0, "return_lse": True}
    assert check_packed(queries, keys, *inputs, forced={}, **options).kernels == [CHECK, *ALL_THREE]


@pytest.mark.parametrize("seed", range(8))
def test_random_packings_are_accurate(seed):
    pick = random.Random(seed)
    r, count, heads = Tensors(pick.choice(DTYPES), seed), pick.randint(1, 3), pick.choice([1, 3])
    queries, keys = (
        [pick.choice(sizes) for _ in range(count)] + [9] for sizes in [(0, 1, 16, 37), (0, 5, 32, 50)]
    )
    slopes = per_head(r, count + 1, heads).detach() if seed % 2 else None
    options = {"causal": pick.random() < 0.6, "window_size": pick.choice([None, (17, 3), (-1, 20)])}
    forced = {"owned": pick.choice([16, 32]), "walked": pick.choice([16, 32]), "wide": seed % 3 == 0}
    ran = check_packed(queries, keys, *tokens(r, queries, keys, heads), slopes, forced=forced, **options)
    assert ran.kernels == [CHECK, *ALL_THREE]


@pytest.mark.slow
def test_more_sequences_than_one_search_step_covers():
    lengths = [0] * 255 + [3, 2, 4]
    inputs = tokens(Tensors(torch.float16), lengths, lengths, heads=1, grad=False)
    assert check_packed(lengths, lengths, *inputs, causal=True).kernels == [CHECK, "attention"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tokens_in_no_sequence_get_zeros_and_max_seqlen_changes_nothing(dtype):
    lengths = [20, 7]
    inner = tokens(Tensors(dtype), lengths, lengths)
    outer = [
        torch.nn.functional.pad(x.detach(), (0, 0, 0, 0, 3, 18), value=math.nan).requires_grad_()
        for x in inner
    ]
    bounds = starts(lengths, first=3)
    with running_as("sm_90", **SMALL_TILE):
        out = flag_gems.flash_attn_varlen_func(*outer, 1, bounds, 1, bounds, causal=True)
        got = [out, *torch.autograd.grad(out.sum(), outer)]
    leaves = exact(*inner)
    (wanted,) = one_by_one(lengths, lengths, *leaves, causal=True)
    for ours, theirs in zip(got, [wanted, *torch.autograd.grad(wanted.sum(), leaves)], strict=True):
        assert_accurate(ours[3:30], theirs, roundings=ROUNDINGS)
        assert not ours[:3].any() and not ours[30:].any()


def into_pages(keys, k, v, page):
    """Into shuffled pages of a cache that is otherwise NaN."""
    width = -(-max(keys) // page)
    order = torch.randperm(len(keys) * width, generator=torch.Generator().manual_seed(0))
    table = order.view(len(keys), width).to(DEVICE, torch.int32)
    caches = [
        torch.full((table.numel(), page, *x.shape[1:]), math.nan, dtype=x.dtype, device=DEVICE)
        for x in (k, v)
    ]
    slots = [
        table[n, torch.arange(length) // page] * page + indices(range(length)) % page
        for n, length in enumerate(keys)
    ]
    for cache, new in zip(caches, (k, v), strict=True):
        cache.flatten(0, 1)[torch.cat(slots)] = new
    return *caches, table


def paged(queries, keys, q, k_cache, v_cache, table, **options):
    lengths = (max(queries), starts(queries), max(keys))
    return flag_gems.flash_attn_varlen_func(
        q, k_cache, v_cache, *lengths, seqused_k=indices(keys), block_table=table, **options
    )


@every_dtype
@pytest.mark.parametrize(("page", "window"), [(16, None), (5, (21, 0)), (64, None)])
def test_prompts_and_decoding_share_a_paged_batch(dtype, page, window):
    queries, keys = [1, 19, 0, 2], [70, 30, 4, 2]
    q, k, v = tokens(Tensors(dtype), queries, keys, heads=6, kv_heads=2, grad=False)
    options = {"causal": True, "window_size": window}
    with running_as("sm_90", owned=32, walked=32) as ran:
        got = paged(queries, keys, q, *into_pages(keys, k, v, page), return_softmax_lse=True, **options)
    assert ran.kernels == [CHECK, "attention"] and ran.launches[1].arguments["PACK"] == 3
    wanted = one_by_one(queries, keys, *exact(q, k, v), return_lse=True, **options)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs, roundings=ROUNDINGS, dtype=dtype)


@every_dtype
def test_decoding_splits_long_and_short_sequences_and_writes_out_in_place(dtype):
    r, queries, keys = Tensors(dtype), [1, 1, 1], [700, 3, 0]
    (q, k, v), sinks = tokens(r, queries, keys, heads=4, grad=False), r(4)
    out = torch.full_like(q, math.nan)
    with running_as("sm_90", walked=128) as ran:
        assert paged(queries, keys, q, *into_pages(keys, k, v, 16), causal=True, s_aux=sinks, out=out) is out
    assert ran.kernels == [CHECK, *SPLIT] and ran.launches[1].arguments["splits"] == 2
    assert_accurate(out, one_by_one(queries, keys, *exact(q, k, v, None, sinks))[0], roundings=ROUNDINGS)


def test_a_static_cache_takes_its_lengths_from_the_device():
    r, keys = Tensors(torch.bfloat16), [37, 2]
    q, k, v = r(2, 4, 16), r(2, 50, 2, 16), r(2, 50, 2, 16)
    with running_as("sm_90") as ran:
        got = flag_gems.flash_attn_varlen_func(q, k, v, 1, starts([1, 1]), 50, seqused_k=indices(keys))
    held = (torch.cat([x[0, :37], x[1, :2]]) for x in (k, v))
    assert ran.kernels == [CHECK, "attention"]
    assert_accurate(got, one_by_one([1, 1], keys, *exact(q, *held))[0], roundings=ROUNDINGS)


def test_pages_behind_the_window_are_not_read():
    q, k, v = tokens(Tensors(torch.float16), [1], [60], grad=False)
    k_cache, v_cache, table = into_pages([60], k, v, 4)
    v_cache[table[0, :12]] = math.nan
    with running_as("sm_90"):
        got = paged([1], [60], q, k_cache, v_cache, table, window_size=(11, 0))
    assert_accurate(got, one_by_one([1], [60], *exact(q, k, v), window_size=(11, 0))[0], roundings=ROUNDINGS)


@interpreter_only
@pytest.mark.parametrize("bad", [-1, 3, 2**31 - 1])
def test_a_block_outside_the_cache_is_an_error_only_if_it_is_read(bad):
    q, k, v = tokens(Tensors(), [1], [40], grad=False)
    *caches, table = into_pages([40], k, v, 16)
    table = torch.cat([table, indices([[bad]])], 1)  # Past the sequence's end.
    table[0, 0] = bad
    window = {"window_size": (23, 0)}
    wanted = one_by_one([1], [40], *exact(q, k, v), **window)[0]
    for attend in (paged, functools.partial(in_pytorch, paged)):
        with running_as(strict=False):
            assert_accurate(attend([1], [40], q, *caches, table, **window), wanted)
            with pytest.raises(RuntimeError, match="a block outside the cache"):
                attend([1], [40], q, *caches, table, window_size=(24, 0))


def in_pytorch(attend, queries, keys, q, *args, **options):
    """Under `torch.func`, where the reference computes the call."""
    return torch.func.vjp(lambda q: attend(queries, keys, q, *args, **options), q)[0]


@interpreter_only
@pytest.mark.parametrize("bounds", [[0, 21, 21], [-1, 9, 20], [0, 12, 11], [40, 30, 2**31 - 1]], ids=str)
def test_lengths_that_fall_or_pass_the_tensors_are_errors(bounds):
    q, k, v = tokens(Tensors(), [20], [20], grad=False)
    good, bad = indices([0, 10, 20]), indices(bounds)
    with running_as(**SMALL_TILE):
        with pytest.raises(IndexError, match="cu_seqlens_q must rise"):
            flag_gems.flash_attn_varlen_func(q, k, v, 9, bad, 9, good)
        with pytest.raises(IndexError, match="cu_seqlens_k must rise"):
            flag_gems.flash_attn_varlen_func(q, k, v, 9, good, 9, bad)
        with pytest.raises(IndexError, match="do not fit its block_table"):
            paged([10, 10], [10, min(bounds) if min(bounds) < 0 else 13], q, *into_pages([10, 10], k, v, 4))


@pytest.mark.parametrize("spelled", [lambda n: indices(n), torch.tensor, numpy.int64])
def test_the_longest_length_may_be_a_tensor(spelled):
    q, k, v = tokens(Tensors(), [5, 3], [5, 3], grad=False)
    with running_as():
        got = flag_gems.flash_attn_varlen_func(
            q, k, v, spelled(5), starts([5, 3]), spelled(5), starts([5, 3])
        )
        assert torch.equal(got, packed([5, 3], [5, 3], q, k, v))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1}, NotImplementedError, "does not support dropout_p"),
        ({"q_v": torch.zeros(1)}, NotImplementedError, "does not support q_v"),
        ({"return_attn_probs": True}, NotImplementedError, "does not support return_attn_probs"),
        ({"cp_world_size": 2}, NotImplementedError, "does not support cp_world_size"),
        ({"seqused_k": indices([5])}, ValueError, "exactly one of cu_seqlens_k and seqused_k"),
        ({"block_table": indices([[0]])}, ValueError, r"must be \(blocks, block_size, heads, dim\)"),
        ({"out": torch.zeros(1)}, ValueError, r"out must be \(5, 2, 16\)"),
    ],
)
def test_what_is_lacking_or_wrong_is_named(options, error, message):
    with pytest.raises(error, match=message):
        packed([5], [5], *tokens(Tensors(), [5], [5]), **options)


def test_pages_refuse_a_gradient():
    q, k, v = tokens(Tensors(), [2], [5], grad=False)
    out = paged([2], [5], q.requires_grad_(), *into_pages([5], k, v, 4), fa_version=2, cp_world_size=1)
    with pytest.raises(NotImplementedError, match="no gradient with a block_table"):
        out.sum().backward()


@every_dtype
@pytest.mark.parametrize("heads", [3, 40])
def test_the_cache_takes_strided_tokens_and_skips_negative_slots(dtype, heads):
    r = Tensors(dtype)
    key, value = r(6, heads, 120).split([72, 48], -1)
    caches = [r(3, heads, 5, 72).transpose(1, 2), r(3, 5, heads, 48)]
    wanted, slots = [x.clone() for x in caches], [14, -1, 0, 7, -5]
    with running_as(wide=heads > 3) as ran:
        flag_gems.reshape_and_cache_flash(key, value, *caches, indices(slots).long(), "auto", None, None)
    assert ran.kernels == ["cache_tokens"]
    for cache, before, new in zip(caches, wanted, (key, value), strict=True):
        before[2, 4], before[0, 0], before[1, 2] = new[0], new[2], new[3]
        assert torch.equal(cache, before)


@interpreter_only
def test_a_slot_past_the_cache_is_an_error():
    new, cache = torch.ones(1, 1, 16), torch.zeros(2, 4, 1, 16)
    with running_as(), pytest.raises(IndexError, match="past the end of the cache"):
        flag_gems.reshape_and_cache_flash(new, new, cache, cache.clone(), indices([8]))
    with pytest.raises(ValueError, match="kv_cache_dtype is 'fp8' and the cache is"):
        flag_gems.reshape_and_cache_flash(new, new, cache, cache.clone(), indices([0]), "fp8", 1.0, 1.0)
    with pytest.raises(ValueError, match="a token for each slot"):
        flag_gems.reshape_and_cache_flash(new, new, cache, cache.clone(), indices([0, 1]))


def test_a_step_of_decoding_compiles_whole():
    def step(q, k, v, k_cache, v_cache, slots, bounds, lengths, table):
        flag_gems.reshape_and_cache_flash(k, v, k_cache, v_cache, slots)
        return flag_gems.flash_attn_varlen_func(
            q, k_cache, v_cache, 1, bounds, 8, seqused_k=lengths, block_table=table
        )

    q, k, v = tokens(Tensors(), [1], [7], grad=False)
    *caches, table = into_pages([6], k[:6], v[:6], 4)
    tables = (table[0, 1:] * 4 + 2, starts([1]), indices([7]), table)
    with running_as(ops=NO_ATEN) as ran:
        got = torch.compile(step, fullgraph=True, backend="aot_eager")(q, k[6:], v[6:], *caches, *tables)
    assert ran.kernels == ["cache_tokens", "check_sequences", "attention"]
    assert_accurate(got, one_by_one([1], [7], *exact(q, k, v))[0])


def test_packed_training_compiles_whole():
    lengths, bounds = [9, 4], starts([9, 4])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(q, k, v):
        return flag_gems.flash_attn_varlen_func(q, k, v, 9, bounds, 9, bounds, causal=True)

    reference = functools.partial(one_by_one, lengths, lengths, causal=True)
    inputs = tokens(Tensors(), lengths, lengths)
    assert check(attend, *inputs, reference=reference, roundings=ROUNDINGS, ops=NO_ATEN).kernels == [
        CHECK,
        *ALL_THREE,
    ]


def assert_decodes_as_generate(model, prompts, steps):
    decode = runpy.run_path(str(EXAMPLE))["decode"]
    with running_as(ops=NO_ATEN) as ran:
        got = decode(model, prompts, steps)
    calls = steps * model.config.num_hidden_layers
    assert (ran.kernels.count("attention"), ran.kernels.count("cache_tokens")) == (calls, calls)
    for prompt, ours in zip(prompts, got, strict=True):
        wanted = model.generate(
            indices([prompt]).long(), max_new_tokens=steps, do_sample=False, eos_token_id=None
        )
        assert ours == wanted[0, len(prompt) :].tolist()
    assert len({token for row in got for token in row}) > steps  # Not one token over and over.


def test_the_paged_decoder_gives_a_tiny_llamas_greedy_tokens():
    transformers = pytest.importorskip("transformers")
    assert len(EXAMPLE.read_text().splitlines()) < 60
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    assert_decodes_as_generate(model, [list(range(3, 18)), [40, 7]], steps=4)


@pytest.mark.slow
def test_the_paged_decoder_gives_a_real_models_greedy_tokens():
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    texts = ["The capital of France is", "One, two, three, four, five, six, seven, eight"]
    assert_decodes_as_generate(
        model, transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids, steps=4
    )
