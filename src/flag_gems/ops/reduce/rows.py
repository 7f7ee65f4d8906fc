"""Views a tensor as rows, one for each result, whatever dimensions are reduced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flag_gems.ops.layout.planner import contiguous_copy
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec


@dataclass(frozen=True)
class Rows:
    """Two dimensions that number the rows, and two that run along each."""

    x: TensorSpec
    """(outer, inner, runs, length). A row has `runs * length` elements."""

    @classmethod
    def of(cls, ctx: Context, x: TensorSpec, kept: Sequence[int], reduced: Sequence[int]) -> "Rows":
        """Rows and their elements are numbered in the order given. Copies what four strides cannot walk."""
        if not x.numel:
            count, length = (math.prod(x.shape[dim] for dim in dims) for dims in (kept, reduced))
            return cls(x.view((count, 1, 1, length), (0, 0, 0, 1)))
        across, along = x.permute(*kept).coalesced(), x.permute(*reduced).coalesced()
        if across.ndim > 2 or along.ndim > 2:
            packed = contiguous_copy(ctx, x.permute(*kept, *reduced))
            return cls(packed.view((across.numel, 1, 1, along.numel), (along.numel, 0, 0, 1)))
        spare = 4 - across.ndim - along.ndim
        return cls(
            x.view(
                (*across.shape, *[1] * spare, *along.shape), (*across.strides, *[0] * spare, *along.strides)
            )
        )

    @property
    def count(self) -> int:
        return self.x.shape[0] * self.x.shape[1]

    @property
    def runs(self) -> int:
        return self.x.shape[2]

    @property
    def length(self) -> int:
        return self.x.shape[3]

    @property
    def across_stride(self) -> int:
        """From one row to the next."""
        return self.x.strides[1 if self.x.shape[1] > 1 else 0]

    @property
    def are_columns(self) -> bool:
        """Whether neighbouring rows lie closer in memory than the neighbours within a row."""
        along = self.x.strides[3]
        return self.count > 1 and along != 1 and 0 < self.across_stride < (along or math.inf)

    @property
    def gathered(self) -> bool:
        """Whether a tile's elements are apart in both directions."""
        return (self.across_stride if self.are_columns else self.x.strides[3]) != 1

    @property
    def arguments(self) -> dict[str, Any]:
        x, inner = self.x, self.x.shape[1]
        outer_stride, inner_stride, run_stride, col_stride = x.strides
        return {
            "x": x,
            "rows": self.count,
            "inner": inner if inner > 1 else None,
            "length": self.length,
            "x_outer": outer_stride,
            "x_inner": inner_stride,
            "x_run": run_stride if self.runs > 1 else None,
            "x_col": col_stride,
        }
