"""Each reduction as an identity and the hooks that it gives the template."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from flag_gems.ops.reduce import hook_kernels as hooks
from flag_gems.ops.reduce import kernels
from flag_gems.ops.tile.dtypes import math_dtype

Identity = Callable[[torch.dtype], float]


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """What elements are combined in: at least 32 bits. An integer result wraps the same either way."""
    return math_dtype(dtype) if dtype.is_floating_point or dtype == torch.int64 else torch.int32


@dataclass(frozen=True)
class Aux:
    """A second value of state, for which `merge` and `collapse` take the place of `combine`."""

    kind: Literal["position", "element", "mean"]
    accompany: Any
    merge: Any
    collapse: Any
    identity: Identity = lambda dtype: 0


@dataclass(frozen=True)
class Reduction:
    identity: Identity = lambda dtype: 0
    prepare: Any = kernels.prepare
    combine: Any = kernels.combine
    finish: Any = kernels.finish
    aux: Aux | None = None
    state: Callable[[torch.dtype], torch.dtype] = state_dtype
    bulky: bool = False
    """Whether `prepare` has many temporaries, which take room where tiles are staged in a vector buffer."""

    @property
    def weighted(self) -> bool:
        """Whether merging needs to know how many elements a state stands for."""
        return self.aux is not None and self.aux.kind == "mean"

    @property
    def hooks(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("prepare", "combine", "finish")}
        return own | {
            name: getattr(self.aux, name) for name in ("accompany", "merge", "collapse") if self.aux
        }


SUM = Reduction()
MEAN = Reduction(finish=hooks.quotient)
PRODUCT = Reduction(lambda dtype: 1, combine=hooks.product)

MAX = Reduction(lowest, combine=hooks.larger)
MIN = Reduction(highest, combine=hooks.smaller)
ANY = Reduction(lambda dtype: 0, hooks.is_nonzero, hooks.larger, state=lambda dtype: torch.int32)
ALL = Reduction(lambda dtype: 1, hooks.is_nonzero, hooks.smaller, state=lambda dtype: torch.int32)

_POSITION = Aux("position", kernels.accompany, hooks.keep_first_largest, hooks.first_largest)
ARGMAX = Reduction(lowest, aux=_POSITION)
ARGMIN = Reduction(lowest, hooks.in_reversed_order, finish=hooks.reversed_order, aux=_POSITION)
RANGE = Reduction(highest, aux=Aux("element", hooks.itself, hooks.widen_range, hooks.whole_range, lowest))

VARIANCE = Reduction(
    prepare=hooks.no_spread,
    finish=hooks.quotient,
    aux=Aux("mean", hooks.itself, hooks.pool_moments, hooks.pooled_moments),
)

COUNT = Reduction(prepare=hooks.is_nonzero, state=lambda dtype: torch.int64)

NORMS: dict[float, Reduction] = {
    0: Reduction(prepare=hooks.is_nonzero),
    1: Reduction(prepare=hooks.magnitude),
    2: Reduction(prepare=hooks.square, finish=hooks.square_root),
    math.inf: Reduction(prepare=hooks.magnitude, combine=hooks.larger),
    -math.inf: Reduction(highest, hooks.magnitude, hooks.smaller),
}
ANY_NORM = Reduction(prepare=hooks.power, finish=hooks.root, bulky=True)
