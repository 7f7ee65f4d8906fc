"""Ordering as sampling and expert routing use it."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

_LOGITS = (64, 128256)


def sort(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    shapes = {"rows": (2, 150)} if tiny else {"vocabulary": _LOGITS, "experts": (16384, 64)}
    for label, shape in shapes.items():
        yield Case(label, (dense(shape, dtype),), {"stable": True})
