"""Gathers and scatters at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Lookups and updates from language models, mixtures of experts, graph networks and recommenders.

dense = TensorSpec.dense


def _indices(*shape: int) -> TensorSpec:
    return dense(shape, torch.int64)


def _sizes(tiny: bool) -> tuple[int, int, int]:
    """Tokens, the model's width and its vocabulary."""
    return (6, 16, 20) if tiny else (16384, 2048, 128256)


def gather(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, vocabulary = _sizes(tiny)
    rows = _indices(tokens, 1).expand((tokens, width))
    yield Case("rows by an expanded index", (dense((tokens, width), dtype), 0, rows))
    if not tiny:
        yield Case("sorted logits", (dense((64, vocabulary), dtype), 1, _indices(64, vocabulary)))


def index_select(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, vocabulary = _sizes(tiny)
    yield Case("embedding", (dense((vocabulary, width), dtype), 0, _indices(tokens)))


def index(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, _ = _sizes(tiny)
    yield Case("an expert's tokens", (dense((tokens, width), dtype), [_indices(tokens // 2)]))
    if not tiny:
        yield Case("routing weights", (dense((tokens, 8), dtype), [_indices(tokens), _indices(tokens)]))


def index_put(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, _ = _sizes(tiny)
    x = dense((tokens, width), dtype)
    yield Case("accumulated rows", (x, [_indices(tokens // 2)], dense((tokens // 2, width), dtype), True))
    if not tiny:
        yield Case("rows", (x, [_indices(tokens // 2)], dense((tokens // 2, width), dtype)))
        yield Case("masked scalar", (x, [dense(x.shape, torch.bool)], dense((), dtype)))
        yield Case("masked sum", (x, [dense(x.shape, torch.bool)], dense((), dtype), True))


def scatter(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    logits = dense((2 if tiny else 64, _sizes(tiny)[2]), dtype)
    yield Case("unsorted logits", (logits, 1, _indices(*logits.shape), logits))


def scatter_add(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield from scatter(dtype, tiny)


def scatter_reduce(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    nodes, edges, width = (4, 6, 16) if tiny else (2**14, 2**18, 256)
    targets = _indices(edges, 1).expand((edges, width))
    yield Case(
        "graph maximum", (dense((nodes, width), dtype), 0, targets, dense((edges, width), dtype), "amax")
    )


def index_add(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, _ = _sizes(tiny)
    x = dense((tokens, width), dtype)
    yield Case("an expert's results", (x, 0, _indices(tokens // 4), dense((tokens // 4, width), dtype)))


def index_copy(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    batch, heads, length, width = (1, 2, 8, 16) if tiny else (8, 8, 4096, 128)
    cache, new = dense((batch, heads, length, width), dtype), dense((batch, heads, length // 4, width), dtype)
    yield Case("key cache", (cache, 2, _indices(length // 4), new))


def masked_scatter(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, _ = _sizes(tiny)
    x = dense((tokens, width), dtype)
    yield Case("image tokens", (x, dense((tokens, 1), torch.bool), x))


def embedding_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, vocabulary = _sizes(tiny)
    yield Case("embedding", (dense((tokens, width), dtype), _indices(tokens), vocabulary, -1, False))


def embedding_bag(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    rows, bags, width = (20, 3, 16) if tiny else (2**20, 8192, 128)
    arguments = dense((rows, width), dtype), _indices(bags * 32), _indices(bags)
    yield Case("mean", (*arguments, False, 1))
    if not tiny:
        yield Case("max", (*arguments, False, 2))
