"""Scans as sampling and expert routing use them."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def cumsum(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    if tiny:
        yield Case("rows", (dense((3, 50), dtype), 1))
        return
    yield Case("vocabulary", (dense((64, 128256), dtype), 1))
    yield Case("tokens by expert", (dense((65536, 64), dtype), 0))


def nonzero(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """Half of the elements are set: see the baseline."""
    x = dense((2, 20) if tiny else (8, 16384), dtype)
    yield Case("expert mask", (x, x.numel // 2))
