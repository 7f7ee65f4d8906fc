"""Timed beside the two indexed assignments that a script would make."""

import functools

import torch
from torch import Tensor

from flag_gems.ops.cache import cases, planner
from flag_gems.runtime.baseline import Baseline, declare_baseline


def _stock(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    place = (slots // key_cache.shape[1], slots % key_cache.shape[1])
    key_cache[place], value_cache[place] = key[: len(slots)], value[: len(slots)]


def _distinct_slots(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    slots.copy_(torch.randperm(key_cache.shape[0] * key_cache.shape[1])[: len(slots)])


declare_baseline(
    planner.reshape_and_cache,
    Baseline(
        _stock,
        functools.partial(cases.reshape_and_cache, tiny=True),
        make_valid=_distinct_slots,
        comparable=lambda results, key, value, key_cache, value_cache, slots: (key_cache, value_cache),
    ),
)
