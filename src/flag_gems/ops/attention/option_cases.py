"""Windows, caps, packed sequences and pages, as the models that use them call for."""

from collections.abc import Iterator
from typing import Any

import torch

from flag_gems.ops.attention import example_kernels as examples
from flag_gems.ops.attention.hooks import Hooks, named, register
from flag_gems.ops.attention.option_reference import EXAMPLE_HOOKS
from flag_gems.ops.attention.reference import keeps_peaks
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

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
) -> Case:
    """`shape` has the heads, those of k and v, the length and the head size."""
    heads, kv_heads, length, dim = shape
    q, kv = (dense((1, length, count, dim), dtype).transpose(1, 2) for count in (heads, kv_heads))
    each_head = [dense((heads,), torch.float32) if wanted else None for wanted in (slopes, sinks)]
    mask = dense((1, 1, length, length), torch.bool) if padded else None
    return Case(label, (q, kv, kv, *each_head, mask, left, 0, 0, softcap, dim**-0.5, hooks, None, "input"))


def programmable(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    if tiny:
        yield causal_case("tiny window cap", dtype, (2, 1, 40, 32), 9, softcap=5.0)
        yield causal_case("tiny alibi sinks", dtype, (2, 1, 24, 32), slopes=True, sinks=True)
        yield causal_case("tiny hooks", dtype, (1, 1, 24, 32), hooks=EXAMPLE_HOOKS)
        return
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
    q, _, _, slopes, *_, softcap, scale, hooks, _, _ = case.args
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


def varlen_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in _packed(dtype, tiny):
        q = case.args[0]
        rows = dense((1 + keeps_peaks(dtype, None, 1.0), 1, q.shape[1], q.shape[0]), torch.float32)
        yield Case(case.label, (q, None, q, rows, False, *case.args))
