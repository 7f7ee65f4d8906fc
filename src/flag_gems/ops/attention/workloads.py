"""Attention at real models' shapes, and what it is timed beside."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flag_gems.ops.attention import example_kernels as examples
from flag_gems.ops.attention import ops, reference
from flag_gems.ops.attention.cache_ops import quantized
from flag_gems.ops.attention.call import FP8, Hooks, keeps_peaks, named, register
from flag_gems.ops.attention.reference import Attention
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
)
from flag_gems.runtime.registry import Case, Op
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
    for case in _training(dtype):
        q, k, v, mask, dropout_p, causal, scale, layout = case.args
        planes = 1 + keeps_peaks(dtype, mask.dtype if mask else None, scale)
        rows, seed = dense((planes, *q.shape[:3]), torch.float32), dense((int(dropout_p > 0),), torch.int64)
        out = dense((*q.shape[:3], v.shape[3]), dtype, q.order)
        yield Case(case.label, (out, q, k, v, mask, out, rows, seed, dropout_p, causal, scale, layout, False))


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


# The options are timed beside FlexAttention, and beside what a script does without it: SDPA under a mask,
# or the whole score matrix where no mask can stand for the option.


def _without_flex(call: Attention) -> Tensor:
    if call.softcap or call.hooks.given or call.slopes is not None or call.sinks is not None:
        return call.forward()[0]
    return F.scaled_dot_product_attention(
        call.q, call.k, call.v, call.seen(), scale=call.scale, enable_gqa=True
    )


def _stock_with_options(*args: Any) -> Tensor:
    return _without_flex(reference.with_options(*args))


def _stock_varlen(*args: Any) -> Tensor:
    call, queries, _ = reference.padded(*args)
    return queries.pack(_without_flex(call))


@functools.cache
def _flex_for(
    shape: tuple[int, int], device: str, left: int, right: int, softcap: float | None
) -> Implementation:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def in_window(batch: Tensor, head: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return (col >= row - left) & (col <= row + right)

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap if softcap else score

    blocks = create_block_mask(in_window, None, None, *shape, device)
    return functools.partial(compiled(flex_attention), score_mod=capped, block_mask=blocks, enable_gqa=True)


def _flex_with_options(*args: Any) -> Tensor:
    call = reference.with_options(*args)
    others = call.slopes, call.sinks, call.mask, call.q_segments
    if call.offset or call.hooks.given or any(x is not None for x in others):
        raise NotImplementedError("it is set up for a window and a cap only")
    shape = (call.q.shape[2], call.k.shape[2])
    sides = (sum(shape) if side is None else side for side in (call.left, call.right))
    return _flex_for(shape, str(call.q.device), *sides, call.softcap)(
        call.q, call.k, call.v, scale=call.scale
    )


def _slopes_and_documents(*args: Any) -> None:
    call = reference.with_options(*args)
    if call.slopes is not None:
        call.slopes.uniform_(0, 0.5)
    for ids in (call.q_segments, call.k_segments):
        if ids is not None:
            ids.copy_(torch.arange(ids.shape[1]) * 8 // ids.shape[1])


def _equal_lengths(q: Tensor, k: Tensor, v: Tensor, slopes: Any, sinks: Any, *tables: Any) -> None:
    """Pages are handed out in a random order."""
    q_starts, k_bounds, table, most_queries, most_keys, *_ = tables
    count = len(q_starts) - 1
    if len(q) > count * most_queries or (table is None and len(k) > count * most_keys):
        raise ValueError("a sequence would be longer than the longest")
    q_starts.copy_(torch.arange(count + 1) * len(q) // count)
    if table is None:
        k_bounds.copy_(torch.arange(count + 1) * len(k) // count)
    else:
        k_bounds.fill_(min(most_keys, table.shape[1] * k.shape[1]))
        table.copy_(torch.randperm(table.numel()).view(table.shape) % len(k))


def _bind_options_backward(forward: Implementation, grad: Tensor, *saved_and_args: Any) -> Call:
    q, k, v, *options = saved_and_args[4:]
    return backward_call(lambda *inputs: forward(*inputs, *options), (q, k, v), (grad,))


def _result_and_lse(results: Sequence[Tensor], *_: Any) -> Sequence[Tensor]:
    """The form of the statistics kept for backward depends on the dtype."""
    return results[:2]


def _declare(op: Op, backward: Op, stock: Implementation, make_valid: Any, **details: Any) -> None:
    def save_forward(
        grad: Tensor, grad_lse: Tensor | None, out: Tensor, rows: Tensor, _: bool, *args: Any
    ) -> None:
        make_valid(*args)
        if grad_lse is not None:
            grad_lse.zero_()
        if not grad.is_meta:
            result, _lse, statistics = calls.run(op, *args)
            out.copy_(result)
            rows.copy_(statistics)

    tiny, tiny_backward = (functools.partial(x.cases, tiny=True) for x in (op, backward))
    declare_baseline(op, Baseline(stock, tiny, make_valid=make_valid, comparable=_result_and_lse, **details))
    details.pop("at_length", None)
    declare_baseline(
        backward,
        Baseline(stock, tiny_backward, make_valid=save_forward, bind=_bind_options_backward, **details),
    )


def _windowed_at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    heads = width // 64
    return causal_case(f"length {length}", dtype, (heads, max(heads // 4, 1), length, 64), 1023)


_declare(
    OPS["programmable_attention"],
    OPS["programmable_attention_backward"],
    _stock_with_options,
    _slopes_and_documents,
    compiled_rivals={"FlexAttention": _flex_with_options},
    at_length=_windowed_at_length,
)
_declare(OPS["varlen_attention"], OPS["varlen_attention_backward"], _stock_varlen, _equal_lengths)


def _stock_widened(*args: Any) -> Tensor:
    call, queries = reference.widened(*args)
    return queries.pack(_without_flex(replace(call, k=call.k.to(call.q.dtype), v=call.v.to(call.q.dtype))))


def _positive(*scales: Tensor | None) -> None:
    for scale in (x for x in scales if x is not None):
        scale.as_strided((), ()).fill_(0.75)


def _valid_fp8(*args: Any) -> None:
    _equal_lengths(*args)
    _positive(*args[14:16])


declare_baseline(
    OPS["fp8_attention"], Baseline(_stock_widened, functools.partial(fp8, tiny=True), make_valid=_valid_fp8)
)
declare_baseline(
    OPS["latent_attention"],
    Baseline(
        lambda *args: _stock_widened(*reference.latent_as_fp8(*args)),
        functools.partial(latent, tiny=True),
        make_valid=lambda *args: _valid_fp8(*reference.latent_as_fp8(*args)),
    ),
)


# Attention is timed beside SDPA, each of its fused backends, and FlexAttention.


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    # The script's own call may have had a shape that no fused backend takes, such as five dimensions.
    with sdpa_kernel(SDPBackend.MATH) if ops.is_unfused_in_stock(layout) else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped
        )


def _sdpa_on(backend: SDPBackend, *args: Any) -> Tensor:
    with sdpa_kernel(backend):
        in_any_layout: Any = (*args[:-1], "input")
        return _sdpa(*in_any_layout)


@functools.cache
def _causal_blocks(queries: int, keys: int, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return create_block_mask(lambda batch, head, row, col: row >= col, None, None, queries, keys, str(device))


@functools.cache
def _compiled_flex() -> Implementation:
    from torch.nn.attention.flex_attention import flex_attention

    return compiled(flex_attention)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    *_: str,
) -> Tensor:
    if mask is not None or dropout_p:
        raise NotImplementedError("it takes no mask tensor and no dropout")
    blocks = _causal_blocks(q.shape[2], k.shape[2], q.device) if causal else None
    return _compiled_flex()(q, k, v, block_mask=blocks, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def _save_forward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *saved_and_options: Any
) -> None:
    saved, options = saved_and_options[:3], saved_and_options[3:-1]
    for tensor, result in zip(saved, calls.run(OPS["attention"], q, k, v, mask, *options), strict=True):
        tensor.copy_(result)


def _bind_backward(
    forward: Implementation, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, *saved_and_options: Any
) -> Call:
    *options, needs_mask = saved_and_options[3:]
    if needs_mask:
        # Ours is not yet summed over the mask's broadcast dimensions, so it has no counterpart to compare.
        with_mask = backward_call(lambda *inputs: forward(*inputs, *options), (q, k, v, mask), (grad,))
        return lambda: with_mask()[:3]
    return backward_call(lambda *inputs: forward(*inputs, mask, *options), (q, k, v), (grad,))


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


def _tiny(dtype: torch.dtype) -> Iterator[Case]:
    yield _tiny_case("tiny causal", dtype, 136, 2)
    yield _tiny_case("tiny boolean mask", dtype, 24, 2, torch.bool)
    yield _tiny_case("tiny additive mask dropout", dtype, 40, 1, dtype, 0.25)


def _at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    return _tiny_case(f"length {length}", dtype, length, width // 64)


def _at_new_length(case: Case) -> Case:
    """The same call, longer by a few tokens that no script is likely to have met."""
    q, k, v, mask, *options = case.args
    q, k, v = (dense((*x.shape[:2], x.shape[2] + 13, x.shape[3]), x.dtype, x.order) for x in (q, k, v))
    mask = mask and dense((1, 1, q.shape[2], k.shape[2]), mask.dtype)
    return Case(case.label, (q, k, v, mask, *options))


def _forward_of(case: Case) -> Case:
    _grad, q, k, v, mask, _out, _rows, _seed, *options, _needs_mask = case.args
    return Case(case.label, (q, k, v, mask, *options))


def _backward_of(case: Case) -> Case:
    q, k, v, mask, dropout_p, causal, scale, layout = case.args
    planes = 1 + keeps_peaks(q.dtype, mask.dtype if mask else None, scale)
    rows, seed = dense((planes, *q.shape[:3]), torch.float32), dense((int(dropout_p > 0),), torch.int64)
    out = dense((*q.shape[:3], v.shape[3]), q.dtype, q.order)
    return Case(case.label, (out, q, k, v, mask, out, rows, seed, dropout_p, causal, scale, layout, False))


_BACKENDS = {
    "SDPA flash": functools.partial(_sdpa_on, SDPBackend.FLASH_ATTENTION),
    "SDPA efficient": functools.partial(_sdpa_on, SDPBackend.EFFICIENT_ATTENTION),
    "SDPA cuDNN": functools.partial(_sdpa_on, SDPBackend.CUDNN_ATTENTION),
}

declare_baseline(
    OPS["attention"],
    Baseline(
        _sdpa,
        _tiny,
        _BACKENDS,
        {"FlexAttention": _flex},
        is_random=lambda q, k, v, mask, dropout_p, *_: dropout_p > 0,
        comparable=lambda results, *_: results[:1],  # The form of what backward reads depends on the dtype.
        at_length=_at_length,
        at_new_length=_at_new_length,
    ),
)
declare_baseline(
    OPS["attention_backward"],
    Baseline(
        _sdpa,
        lambda dtype: map(_backward_of, _tiny(dtype)),
        _BACKENDS,
        {"FlexAttention": _flex},
        make_valid=_save_forward,
        bind=_bind_backward,
        is_random=lambda grad, q, k, v, mask, out, rows, seed, dropout_p, *_: dropout_p > 0,
        at_new_length=lambda case: _backward_of(_at_new_length(_forward_of(case))),
        at_length=lambda *sizes: _backward_of(_at_length(*sizes)),
    ),
)


# Timed beside the two indexed assignments that a script would make.


def _assign_to_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *scales: Tensor
) -> None:
    place = (slots // key_cache.shape[1], slots % key_cache.shape[1])
    if scales:
        key, value = (quantized(x, by, key_cache.dtype) for x, by in zip((key, value), scales, strict=True))
    key_cache[place], value_cache[place] = key[: len(slots)], value[: len(slots)]


def _distinct_slots(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *scales: Tensor
) -> None:
    slots.copy_(torch.randperm(key_cache.shape[0] * key_cache.shape[1])[: len(slots)])
    _positive(*scales)


declare_baseline(
    OPS["reshape_and_cache"],
    Baseline(
        _assign_to_cache,
        functools.partial(reshape_and_cache, tiny=True),
        make_valid=_distinct_slots,
        comparable=lambda results, key, value, key_cache, value_cache, *_: (key_cache, value_cache),
    ),
)
