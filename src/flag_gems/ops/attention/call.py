"""One call of the attention kernels, whichever op it came through, and what makes it valid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from flag_gems.ops.attention.hooks import Hooks
from flag_gems.ops.attention.reference import keeps_peaks
from flag_gems.ops.tile.sizes import FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec

LARGEST_HEAD = 256
LONGEST = 2**30
"""Positions are 32-bit integers, and the kernels add two of them."""


@dataclass(frozen=True)
class Sequences:
    """Where each packed sequence lies. Its keys have `k_starts`, or else `k_lengths` and a table of pages."""

    q_starts: TensorSpec
    k_starts: TensorSpec | None
    k_lengths: TensorSpec | None
    table: TensorSpec | None
    most_queries: int
    most_keys: int
    """These two choose tiles and splits. No result depends on them."""

    @property
    def count(self) -> int:
        return self.q_starts.numel - 1


@dataclass(frozen=True)
class Call:
    """q, k and v are (batch, heads, length, dim): one batch of packed sequences, or a batch for each page."""

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    scale: float
    mask: TensorSpec | None = None
    dropout_p: float = 0.0
    left: int | None = None
    right: int | None = None
    """How far a query sees on each side of its position; None for no limit. Causal is a `right` of 0."""
    offset: int = 0
    """The first query's position. Packed sequences work out their own, to end at their last key."""
    softcap: float | None = None
    slopes: TensorSpec | None = None
    sinks: TensorSpec | None = None
    hooks: Hooks = field(default_factory=Hooks)
    sequences: Sequences | None = None
    config: Sequence[int] = ()
    """Values for `tiles.CONFIG_FIELDS`; 0 leaves one as it is."""

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def table(self) -> TensorSpec | None:
        return self.sequences.table if self.sequences else None

    @property
    def keys(self) -> int:
        """The most that a query could see."""
        return self.k.shape[2] * (self.table.shape[1] if self.table else 1)

    @property
    def lengths(self) -> tuple[int, int]:
        """The queries and keys of the longest sequence."""
        if self.sequences is None:
            return self.q.shape[2], self.keys
        return min(self.sequences.most_queries, self.q.shape[2]), min(self.sequences.most_keys, self.keys)

    @property
    def changes_scores(self) -> bool:
        return bool(self.softcap or self.slopes) or self.hooks.score_mod is not None

    @property
    def planes(self) -> int:
        """Statistics kept for each query: its log-sum, and its peak if that is kept apart."""
        mask_dtype = self.mask.dtype if self.mask else None
        return 1 + keeps_peaks(self.q.dtype, mask_dtype, self.scale, self.changes_scores)

    @property
    def options(self) -> tuple[str, ...]:
        """Those beyond SDPA's."""
        used = {
            "window": self.left is not None,
            "softcap": self.softcap,
            "alibi": self.slopes,
            "sinks": self.sinks,
            "hooks": self.hooks.given,
            "packed": self.sequences,
            "paged": self.table,
        }
        return tuple(name for name, value in used.items() if value)


def check(ctx: Context, call: Call) -> None:
    q, k, v, mask = call.q, call.k, call.v, call.mask
    ctx.require_dtypes(FLOATS, q)
    require(q.dtype == k.dtype == v.dtype, "dtypes differ")
    require(q.ndim == k.ndim == v.ndim == 4, "q, k and v must have 4 dimensions")
    same_batch = call.table or q.shape[0] == k.shape[0]
    require(same_batch and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3], "shapes differ")
    require(min(q.shape[1], k.shape[1]) > 0 and q.shape[1] % k.shape[1] == 0, "heads do not form groups")
    require(all(0 < x.shape[3] <= LARGEST_HEAD for x in (q, v)), f"head size is not 1 to {LARGEST_HEAD}")
    require(0 <= call.dropout_p <= 1, "dropout_p is not a probability")
    reach = q.shape[2] * call.group + call.keys + abs(call.offset)
    require(max(reach, q.shape[0] * q.shape[1]) < LONGEST, "a dimension is too long")
    require(all(side is None or side >= 0 for side in (call.left, call.right)), "a window's side is negative")
    require(call.softcap is None or 0 < call.softcap < math.inf, "softcap is not positive and finite")

    batch, heads = call.sequences.count if call.sequences else q.shape[0], q.shape[1]
    ctx.require_dtypes(FLOATS, call.slopes, call.sinks)
    require(
        call.slopes is None or call.slopes.shape in ((heads,), (batch, heads)),
        f"alibi_slopes must have the shape ({heads},) or ({batch}, {heads})",
    )
    require(call.sinks is None or call.sinks.shape == (heads,), f"sinks must have the shape ({heads},)")
    if mask is not None:
        accepted = (torch.bool, torch.float32, q.dtype)
        require(mask.dtype in accepted, "the mask's dtype is not bool, float32 or q's")
        fits = mask.ndim >= 2 and mask.broadcasts_to((*q.shape[:3], k.shape[2]))
        require(fits, "the mask does not broadcast to the scores")


def check_saved(call: Call, grad: TensorSpec, out: TensorSpec, rows: TensorSpec) -> None:
    q = call.q
    require(
        all((x.shape, x.dtype) == ((*q.shape[:3], call.v.shape[3]), q.dtype) for x in (grad, out))
        and (rows.shape, rows.dtype) == ((call.planes, *q.shape[:3]), torch.float32)
        and rows.contiguous,
        "the saved tensors are not the forward pass's",
    )
