"""Attention at real models' shapes."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from flag_gems.ops.attention import example_kernels as examples
from flag_gems.ops.attention.call import FP8, Hooks, keeps_peaks, named, register
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Attention over 16K tokens of a model 2048 wide, laid out as projections leave them.

dense = TensorSpec.dense

_TOKENS, _WIDTH = 16384, 2048


def _case(
    label: str,
    dtype: torch.dtype,
    length: int,
    dim: int,
    *,
    causal: bool = False,
    group: int = 1,
    mask: torch.dtype | None = None,
    dropout_p: float = 0.0,
) -> Case:
    batch, heads = _TOKENS // length, _WIDTH // dim
    q, kv = (dense((batch, length, count, dim), dtype).transpose(1, 2) for count in (heads, heads // group))
    padding = None if mask is None else dense((batch, 1, length, length), mask)
    return Case(label, (q, kv, kv, padding, dropout_p, causal, dim**-0.5, "input"))


def of_heads(dtype: torch.dtype, heads: int, group: int, length: int, dim: int, causal: bool) -> Case:
    """`heads` counts across the batch, whose rows have up to 32."""
    own = min(heads, 32)
    q, kv = (
        dense((heads // own, length, count, dim), dtype).transpose(1, 2) for count in (own, own // group)
    )
    label = f"{heads} heads of {dim} length {length} {'causal' if causal else 'full'}" + " grouped" * (
        group > 1
    )
    return Case(label, (q, kv, kv, None, 0.0, causal, dim**-0.5, "input"))


def size_grid(dtype: torch.dtype) -> Iterator[Case]:
    """A call for each shape class that long training steps fall into, the most usual first."""
    all_rows, lengths = (2**19, 2**18, 2**17, 2**20, 2**16), (2048, 4096, 8192, 1024, 16384, 32768)
    kinds = ((True, 4), (True, 1), (False, 1))
    for (causal, group), rows, length, dim in itertools.product(kinds, all_rows, lengths, (128, 64)):
        if rows >= 16 * length:
            yield of_heads(dtype, rows // length, group, length, dim, causal)


def _training(dtype: torch.dtype) -> Iterator[Case]:
    for dim in (64, 128):
        for length in (1024, 4096, 16384):
            yield _case(f"head {dim} length {length} full", dtype, length, dim)
            yield _case(f"head {dim} length {length} causal", dtype, length, dim, causal=True)
        yield _case(f"head {dim} grouped", dtype, 4096, dim, causal=True, group=4)
        yield _case(f"head {dim} boolean mask", dtype, 2048, dim, group=4, mask=torch.bool)
    yield _case("head 64 additive mask dropout", dtype, 512, 64, mask=dtype, dropout_p=0.1)
    yield _case("head 256 causal", dtype, 4096, 256, causal=True)
    yield _case("head 72 full", dtype, 1024, 72)  # SigLIP's: not a multiple of 16.
    yield _case("head 80 causal", dtype, 2048, 80, causal=True)  # Phi-2's.
    yield _case("head 96 causal", dtype, 4096, 96, causal=True)  # Phi-3's.
    yield _case("head 192 causal", dtype, 4096, 192, causal=True)
    q, k, v, *options = _case("", dtype, 4096, 128, causal=True).args
    q = dense((4, 4096, 16, 192), dtype).transpose(1, 2)
    yield Case("deepseek", (q, q, v, *options))
    q, k = (dense((1, 2048, heads, 128), dtype).transpose(1, 2) for heads in (32, 8))
    yield Case("llama batch 1", (q, k, k, *options))


def attention(dtype: torch.dtype) -> Iterator[Case]:
    yield from _training(dtype)
    q, kv = dense((32, 32, 1, 128), dtype), dense((32, 8, 2048, 128), dtype)
    yield Case("decoding", (q, kv, kv, None, 0.0, False, 128**-0.5, "input"))
    q, kv = dense((1, 32, 1, 128), dtype), dense((1, 8, 65536, 128), dtype)
    yield Case("decoding long", (q, kv, kv, None, 0.0, False, 128**-0.5, "input"))


def attention_backward(dtype: torch.dtype) -> Iterator[Case]:
    return map(plain_backward_of, _training(dtype))


def _tiny_case(
    label: str,
    dtype: torch.dtype,
    length: int,
    heads: int,
    mask: torch.dtype | None = None,
    drop: float = 0.0,
) -> Case:
    q, kv = (dense((1, length, count, 64), dtype).transpose(1, 2) for count in (heads, max(heads // 4, 1)))
    padding = None if mask is None else dense((1, 1, length, length), mask)
    return Case(label, (q, kv, kv, padding, drop, mask is None, 0.125, "input"))


def tiny_attention(dtype: torch.dtype) -> Iterator[Case]:
    yield _tiny_case("tiny causal", dtype, 136, 2)
    yield _tiny_case("tiny boolean mask", dtype, 24, 2, torch.bool)
    yield _tiny_case("tiny additive mask dropout", dtype, 40, 1, dtype, 0.25)


def at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    return _tiny_case(f"length {length}", dtype, length, width // 64)


def at_new_length(case: Case) -> Case:
    """The same call, longer by a few tokens that no script is likely to have met."""
    q, k, v, mask, *options = case.args
    q, k, v = (dense((*x.shape[:2], x.shape[2] + 13, x.shape[3]), x.dtype, x.order) for x in (q, k, v))
    mask = mask and dense((1, 1, q.shape[2], k.shape[2]), mask.dtype)
    return Case(case.label, (q, k, v, mask, *options))


def plain_forward_of(case: Case) -> Case:
    _grad, q, k, v, mask, _out, _rows, _seed, *options, _needs_mask = case.args
    return Case(case.label, (q, k, v, mask, *options))


def plain_backward_of(case: Case) -> Case:
    q, k, v, mask, dropout_p, causal, scale, layout = case.args
    planes = 1 + keeps_peaks(q.dtype, mask.dtype if mask else None, scale)
    rows, seed = dense((planes, *q.shape[:3]), torch.float32), dense((int(dropout_p > 0),), torch.int64)
    out = dense((*q.shape[:3], v.shape[3]), q.dtype, q.order)
    return Case(case.label, (out, q, k, v, mask, out, rows, seed, dropout_p, causal, scale, layout, False))


# Windows, caps, packed sequences and pages, as the models that use them call for.


EXAMPLE_HOOKS = "example"
"""They use operators alone, so they run on PyTorch's tensors too."""
register(Hooks(examples.tilt, examples.tilt_grad, examples.dilated, examples.louder_start), EXAMPLE_HOOKS)

_PAGE = 16


def causal_case(
    label: str,
    dtype: torch.dtype,
    shape: tuple[int, int, int, int],
    left: int | None = None,
    *,
    softcap: float | None = None,
    slopes: bool = False,
    sinks: bool = False,
    padded: bool = False,
    hooks: str | None = None,
    documents: bool = False,
) -> Case:
    """`shape` has the heads, those of k and v, the length and the head size."""
    heads, kv_heads, length, dim = shape
    q, kv = (dense((1, length, count, dim), dtype).transpose(1, 2) for count in (heads, kv_heads))
    each_head = [dense((heads,), torch.float32) if wanted else None for wanted in (slopes, sinks)]
    mask = dense((1, 1, length, length), torch.bool) if padded else None
    segments = [dense((1, length), torch.int32)] * 2 * documents
    return Case(
        label, (q, kv, kv, *each_head, mask, left, 0, 0, softcap, dim**-0.5, hooks, None, "input", *segments)
    )


def programmable(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    if tiny:
        yield causal_case("tiny window cap", dtype, (2, 1, 40, 32), 9, softcap=5.0)
        yield causal_case("tiny alibi sinks", dtype, (2, 1, 24, 32), slopes=True, sinks=True)
        yield causal_case("tiny hooks", dtype, (1, 1, 24, 32), hooks=EXAMPLE_HOOKS)
        yield causal_case("tiny documents", dtype, (2, 1, 40, 32), documents=True)
        return
    yield causal_case("llama 8 documents", dtype, (32, 8, 8192, 128), documents=True)
    yield causal_case("llama 1B 8 documents", dtype, (32, 8, 8192, 64), documents=True)
    yield causal_case("mistral window", dtype, (32, 8, 8192, 128), 4095)
    yield causal_case("mistral window padded", dtype, (32, 8, 8192, 128), 4095, padded=True)
    yield causal_case("gemma 2 window cap", dtype, (32, 16, 8192, 128), 4095, softcap=50.0)
    yield causal_case("gemma 3 window", dtype, (8, 4, 8192, 256), 1023)
    yield causal_case("gpt-oss window sinks", dtype, (64, 8, 4096, 64), 127, sinks=True)
    yield causal_case("bloom alibi", dtype, (32, 32, 4096, 128), slopes=True)
    yield causal_case("three hooks", dtype, (32, 8, 4096, 64), hooks=EXAMPLE_HOOKS)


def programmable_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return map(backward_of, programmable(dtype, tiny))


def backward_of(case: Case) -> Case:
    q, _, _, slopes, _, _, _, _, _, softcap, scale, hooks, *_ = case.args
    changed = bool(slopes or softcap) or "score_mod" in named(hooks).given
    rows = dense((1 + keeps_peaks(q.dtype, None, scale, changed), *q.shape[:3]), torch.float32)
    return Case(case.label, (q, None, q, rows, False, *case.args))


def windowed_at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    heads = width // 64
    return causal_case(f"length {length}", dtype, (heads, max(heads // 4, 1), length, 64), 1023)


def _varlen_case(
    label: str,
    dtype: torch.dtype,
    heads: tuple[int, int, int],
    count: int,
    queries: int,
    keys: int | None = None,
) -> Case:
    """`count` sequences. `heads` has those of q, those of k and v, and their size. `keys` lie in pages."""
    q, starts = dense((count * queries, heads[0], heads[2]), dtype), dense((count + 1,), torch.int32)
    tables: tuple[Any, ...] = (starts, None)
    kv = dense((count * queries, *heads[1:]), dtype)
    if keys:
        kv = dense((count * keys // _PAGE, _PAGE, *heads[1:]), dtype)
        tables = (dense((count,), torch.int32), dense((count, keys // _PAGE), torch.int32))
    options = (queries, keys or queries, None, 0, None, heads[2] ** -0.5)
    return Case(label, (q, kv, kv, None, None, starts, *tables, *options))


def _packed(dtype: torch.dtype, tiny: bool) -> Iterator[Case]:
    if tiny:
        yield _varlen_case("tiny packed", dtype, (2, 1, 32), 2, 20)
        return
    yield _varlen_case("packed head 128", dtype, (32, 8, 128), 8, 2048)
    yield _varlen_case("packed head 64", dtype, (32, 8, 64), 32, 512)


def varlen(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield from _packed(dtype, tiny)
    if tiny:
        yield _varlen_case("tiny paged", dtype, (2, 1, 32), 2, 1, 512)
        return
    yield _varlen_case("paged decoding long", dtype, (32, 8, 128), 1, 1, 131072)
    yield _varlen_case("paged decoding batch", dtype, (32, 8, 128), 64, 1, 4096)
    yield _varlen_case("paged prompt", dtype, (32, 8, 128), 4, 512, 4096)


def fp8(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    paged = (case for case in varlen(dtype, tiny) if "paged" in case.label)
    for case, stored in zip(paged, (FP8[0], FP8[0], FP8[1]), strict=False):
        q, k, _, *rest = case.args
        cache, descale = dense(k.shape, stored), dense((), torch.float32).expand((rest[3].numel, k.shape[2]))
        yield Case(case.label, (q, cache, cache, *rest, descale, descale))


def latent(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """DeepSeek-V3's 128 heads, whole and as one of eight devices has them. fp32 has no kernel that wide."""
    shapes = {
        "deepseek": (64, 128, 4096, dtype),
        "deepseek sharded": (64, 16, 4096, dtype),
        "deepseek long": (1, 16, 131072, dtype),
        "deepseek fp8": (64, 16, 4096, FP8[0]),
    }
    dim, v_dim = (48, 32) if tiny else (192, 128) if dtype == torch.float32 else (576, 512)
    for label, (count, heads, keys, stored) in ({"tiny": (2, 4, 128, dtype)} if tiny else shapes).items():
        q, cache = dense((count, heads, dim), dtype), dense((count * keys // 64, 64, 1, dim), stored)
        tables = (dense(shape, torch.int32) for shape in ((count + 1,), (count,), (count, keys // 64)))
        descale = None if stored == dtype else dense((), torch.float32).expand((count, 1))
        yield Case(label, (q, cache, *tables, 1, v_dim, True, dim**-0.5, descale))


def varlen_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in _packed(dtype, tiny):
        q = case.args[0]
        rows = dense((1 + keeps_peaks(dtype, None, 1.0), 1, q.shape[1], q.shape[0]), torch.float32)
        yield Case(case.label, (q, None, q, rows, False, *case.args))


# Llama-3-8B's keys and values, cut from its fused projection.


def reshape_and_cache(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    pages, dim, sizes = (4, 32, (5,)) if tiny else (4096, 128, (8192, 64))
    cache = dense((pages, 16, 8, dim), dtype)
    for tokens in sizes:
        new = dense((tokens, 48, dim), dtype).narrow(1, 0, 8)
        yield Case(f"{tokens} tokens", (new, new, cache, cache, slots := dense((tokens,), torch.int64)))
    narrow, scale = dense(cache.shape, FP8[0]), dense((), torch.float32).expand((8,))
    yield Case("fp8", (new, new, narrow, narrow, slots, scale, scale))
    if not tiny:
        cache = dense((1024, 64, 1, 576), dtype)
        halves = cache.narrow(3, 0, 512), cache.narrow(3, 0, 64)
        yield Case("latent", (*(dense((tokens, 1, x.shape[3]), dtype) for x in halves), *halves, slots))
