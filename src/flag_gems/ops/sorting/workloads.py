"""Sorts and lookups at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Ordering as sampling and expert routing use it.

dense = TensorSpec.dense

_LOGITS = (64, 128256)


def sort_cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    shapes = {"rows": (2, 150)} if tiny else {"vocabulary": _LOGITS, "experts": (16384, 64)}
    for label, shape in shapes.items():
        yield Case(label, (dense(shape, dtype),), {"stable": True})


def topk_cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    if tiny:
        yield Case("routing", (dense((4, 8), dtype), 2))
        return
    yield Case("routing", (dense((16384, 256), dtype), 8))
    yield Case("sampling", (dense(_LOGITS, dtype), 50))


def _tokens(dtype: torch.dtype, tiny: bool) -> TensorSpec:
    return dense((2, 20) if tiny else (64, 8192), dtype)


def isin(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("stop tokens", (_tokens(dtype, tiny), dense((3,), dtype)))
    if not tiny:
        yield Case("banned tokens", (_tokens(dtype, tiny), dense((100,), dtype)))


def scalar_in_tensor(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("stop tokens", (2, dense((3,), dtype)))


def tensor_in_scalar(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("stop token", (_tokens(dtype, tiny), 2))


def histc_cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("tokens by expert", (_tokens(dtype, tiny), 64, 0, 63))
