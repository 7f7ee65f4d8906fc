"""Llama-3-8B's keys and values, cut from its fused projection."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def reshape_and_cache(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    pages, dim, sizes = (4, 32, (5,)) if tiny else (4096, 128, (8192, 64))
    cache = dense((pages, 16, 8, dim), dtype)
    for tokens in sizes:
        new = dense((tokens, 48, dim), dtype).narrow(1, 0, 8)
        yield Case(f"{tokens} tokens", (new, new, cache, cache, dense((tokens,), torch.int64)))
