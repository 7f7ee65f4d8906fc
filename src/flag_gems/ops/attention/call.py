"""One call of the attention kernels, whichever op it came through."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from flag_gems.ops.attention import kernels
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.source import bind_hooks
from flag_gems.templates.sizes import FLOATS, ceil_div

# A user's hooks, under a name: a plan's key and a dispatcher op's schema can hold text but no function.

_CALLERS = ("hooked_scores", "times_prob_mod", "times_score_mod_grad")


@dataclass(frozen=True)
class Hooks:
    score_mod: Any = None
    score_mod_grad: Any = None
    mask_mod: Any = None
    prob_mod: Any = None

    @property
    def given(self) -> dict[str, Any]:
        return {role: hook for role, hook in vars(self).items() if hook is not None}

    def bind(self, kernel: Any) -> Any:
        if not self.given:
            return kernel
        callers = {name: bind_hooks(getattr(kernels, name), **self.given) for name in _CALLERS}
        return bind_hooks(kernel, **callers)


_named: dict[str | None, Hooks] = {None: Hooks()}


def register(hooks: Hooks, name: str | None = None) -> str:
    """The default name lasts as long as the process. It holds addresses, which are never reused: we keep the
    functions alive."""
    name = name or " ".join(f"{role}={id(hook):x}" for role, hook in hooks.given.items())
    _named.setdefault(name, hooks)
    return name


def named(name: str | None) -> Hooks:
    require(name in _named, "its hooks belong to another process")
    return _named[name]


# One call of the attention kernels, whichever op it came through, and what makes it valid.

DROPOUT_LEVELS = 2**24
LARGEST_HEAD, LARGEST_LATENT = 256, 512 + 128
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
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


Values = TypeVar("Values", TensorSpec, torch.Tensor)


@dataclass(frozen=True)
class Options(Generic[Values]):
    """All that attention can be asked, of specs or of tensors. q, k and v are (batch, heads, length, dim)."""

    q: Values
    k: Values
    v: Values
    scale: float
    mask: Values | None = None
    dropout_p: float = 0.0
    left: int | None = None
    right: int | None = None
    """How far a query sees on each side of its position; None for no limit. Causal is a `right` of 0."""
    offset: Any = 0
    """The first query's position. The reference also takes a tensor, with one for each batch."""
    softcap: float | None = None
    slopes: Values | None = None
    sinks: Values | None = None
    hooks: Hooks = field(default_factory=Hooks)
    q_segments: Values | None = None
    k_segments: Values | None = None
    """(batch, length). A query sees only the keys of its own segment, and a negative one is no segment."""

    @property
    def changes_scores(self) -> bool:
        return bool(self.softcap) or self.slopes is not None or self.hooks.score_mod is not None

    @property
    def planes(self) -> int:
        """Statistics kept for each query: its log-sum, and its peak if that is kept apart."""
        mask_dtype = None if self.mask is None else self.mask.dtype
        return 1 + keeps_peaks(self.q.dtype, mask_dtype, self.scale, self.changes_scores)

    @property
    def dropout_threshold(self) -> int:
        return round(self.dropout_p * DROPOUT_LEVELS)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0


def keeps_peaks(
    dtype: torch.dtype, mask_dtype: torch.dtype | None, scale: float, changed: bool = False
) -> bool:
    """Whether scores are kept in natural units, apart from their peak: slower, and exact at any size."""
    return changed or dtype == torch.float32 or mask_dtype not in (None, torch.bool) or scale <= 0


@dataclass(frozen=True)
class Call(Options[TensorSpec]):
    """Packed sequences are one batch, and end at their last keys. Paged keys have a batch for each page."""

    sequences: Sequences | None = None
    config: Sequence[int] = ()
    """Values for `tiles.CONFIG_FIELDS`; 0 leaves one as it is."""
    k_descale: TensorSpec | None = None
    v_descale: TensorSpec | None = None
    """(sequences, heads of k), where k and v are FP8."""
    is_latent: bool = False
    """Whether v is the first features of k."""
    deterministic: bool = False
    """Whether the caller wants the same bits on every run, whatever torch's own setting is."""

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

    def tiles(self, rows: int, block: int) -> int:
        """As `sequence_kernels.count_tiles`."""
        return rows // block + self.sequences.count + 2 if self.sequences else ceil_div(rows, block)

    @property
    def options(self) -> tuple[str, ...]:
        """Those beyond SDPA's."""
        used = {
            "window": self.left is not None,
            "softcap": self.softcap,
            "alibi": self.slopes,
            "sinks": self.sinks,
            "hooks": self.hooks.given,
            "segments": self.q_segments,
            "packed": self.sequences,
            "paged": self.table,
            "fp8": self.k_descale,
            "latent": self.is_latent,
        }
        return tuple(name for name, value in used.items() if value)


@dataclass(frozen=True)
class Gradients:
    """Where backward writes. The last three are not summed: a term for each score, or for each query."""

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None = None
    slopes: TensorSpec | None = None
    sinks: TensorSpec | None = None


def check(ctx: Context, call: Call) -> None:
    q, k, v, mask = call.q, call.k, call.v, call.mask
    ctx.require_dtypes(FLOATS, q)
    require(k.dtype == v.dtype and (call.k_descale or q.dtype == k.dtype), "dtypes differ")
    ctx.require_dtypes(FP8, call.k_descale and k)
    require(q.ndim == k.ndim == v.ndim == 4, "q, k and v must have 4 dimensions")
    same_batch = call.table or q.shape[0] == k.shape[0]
    require(same_batch and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3], "shapes differ")
    require(min(q.shape[1], k.shape[1]) > 0 and q.shape[1] % k.shape[1] == 0, "heads do not form groups")
    largest = LARGEST_LATENT if call.is_latent else LARGEST_HEAD
    require(all(0 < x.shape[3] <= largest for x in (q, v)), f"head size is not 1 to {largest}")
    require(0 <= call.dropout_p <= 1, "dropout_p is not a probability")
    reach = q.shape[2] * call.group + call.keys + abs(call.offset)
    require(max(reach, q.shape[0] * q.shape[1]) < LONGEST, "a dimension is too long")
    require(all(side is None or side >= 0 for side in (call.left, call.right)), "a window's side is negative")
    require(call.softcap is None or 0 < call.softcap < math.inf, "softcap is not positive and finite")

    batch, heads = call.sequences.count if call.sequences else q.shape[0], q.shape[1]
    ctx.require_dtypes(FLOATS, call.slopes, call.sinks, call.k_descale, call.v_descale)
    if call.k_descale or call.v_descale:
        fit = all(x and x.shape == (batch, k.shape[1]) for x in (call.k_descale, call.v_descale))
        require(fit and call.table, "an FP8 cache needs a table, and descales of (sequences, heads)")
    require(
        call.slopes is None or call.slopes.shape in ((heads,), (batch, heads)),
        f"alibi_slopes must have the shape ({heads},) or ({batch}, {heads})",
    )
    require(call.sinks is None or call.sinks.shape == (heads,), f"sinks must have the shape ({heads},)")
    for ids, x in ((call.q_segments, q), (call.k_segments, k)) if call.q_segments or call.k_segments else ():
        fits = ids and (ids.shape, ids.dtype) == ((batch, x.shape[2]), torch.int32)
        require(fits, "segments must be int32, with one for each query and each key of each batch")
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


def memory_order(layout: str, like: tuple[int, ...]) -> tuple[int, ...]:
    """A result's order in memory: "contiguous", "tokens" (heads inside tokens) or "input" (`like`)."""
    if layout == "input":
        return (*(dim for dim in like if dim != 3), 3)
    return (0, 2, 1, 3) if layout == "tokens" else (0, 1, 2, 3)


def new_result(ctx: Context, call: Call, layout: str) -> TensorSpec:
    return ctx.empty((*call.q.shape[:3], call.v.shape[3]), call.q.dtype, memory_order(layout, call.q.order))


def new_gradients(ctx: Context, call: Call, layout: str) -> list[TensorSpec]:
    return [ctx.empty(x.shape, x.dtype, memory_order(layout, x.order)) for x in (call.q, call.k, call.v)]


def result_orders(call: Any) -> list[tuple[int, ...]]:
    return [memory_order(call.layout, call.q.order)]


def gradient_orders(call: Any) -> list[tuple[int, ...]]:
    return [memory_order(call.layout, x.order) for x in (call.q, call.k, call.v)]
