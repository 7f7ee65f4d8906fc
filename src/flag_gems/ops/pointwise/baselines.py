"""Functions that are not defined everywhere are timed where they are."""

import functools
from typing import Any

from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import declare_baseline, plain_baseline

_ON_FRACTIONS = """acos addcdiv asin atanh div floor_divide fmod log log10 log1p log2 pow reciprocal remainder
rsqrt sqrt tan"""


def _within(low: float, high: float, *args: Any, **kwargs: Any) -> None:
    for x in args:
        if isinstance(x, Tensor):
            x.uniform_(low, high)


for _name, _low in (*((name, 0.1) for name in _ON_FRACTIONS.split()), ("acosh", 1.1)):
    declare_baseline(
        OPS[_name], plain_baseline(OPS[_name], make_valid=functools.partial(_within, _low, _low + 0.8))
    )
