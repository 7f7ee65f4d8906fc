"""How a resize maps the positions of its result to those of its input, and back."""

import math
from dataclasses import dataclass

from flag_gems.runtime.context import INT32_LIMIT
from flag_gems.runtime.plan import require


@dataclass(frozen=True)
class Stretch:
    """One axis, from `size` elements to `count`. Position j lies at `(j + shift) * scale - shift`."""

    size: int
    count: int
    scale: float
    shift: float = 0.0
    reach: int = 0
    """How far past its own element a position reads: 0 for nearest, 1 for linear."""

    @property
    def inverse(self) -> float:
        return 1 / self.scale if self.scale else 0.0

    @property
    def lead(self) -> float:
        """No position before `i * inverse + lead` reads element i."""
        return (self.shift - self.reach) * self.inverse - self.shift - self._margin

    @property
    def readers(self) -> int:
        """From there, how many positions to ask. The last element also has all those that overshoot."""
        usual = math.floor((self.reach + 1) * self.inverse + 2 * self._margin) + 1
        last = self.count - max(math.ceil((self.size - 1) * self.inverse + self.lead - self._margin), 0)
        return min(max(usual, last), self.count)

    @property
    def _margin(self) -> float:
        """More than fp32's rounding can move a position."""
        return (self.size + 2) * self.inverse * 2**-20


def nearest_stretch(size: int, count: int, factor: float | None, round_factor: bool) -> Stretch:
    """With `round_factor`, a result of the same size or of twice the size ignores the factor."""
    return Stretch(
        size, count, _scale(size, count, None if round_factor and count in (size, 2 * size) else factor)
    )


def linear_stretch(size: int, count: int, factor: float | None, align_corners: bool) -> Stretch:
    if align_corners:
        return Stretch(size, count, (size - 1) / (count - 1) if count > 1 else 0.0, reach=1)
    return Stretch(size, count, _scale(size, count, factor), shift=0.5, reach=1)


def _scale(size: int, count: int, factor: float | None) -> float:
    if not (factor and factor > 0):
        return size / count
    require(count / factor < max(INT32_LIMIT, size + 1), "a factor puts positions far past the input")
    return 1 / factor
