"""Which rows of a padded batch are computed, and the moves between the two layouts."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fusion.transformers.masks import LazyMask, MaskRule, lazy_mask
from flag_gems.runtime import reuse


@dataclass(frozen=True, eq=False)
class Packing:
    """A padded tensor is (batch, width, ...), and a packed one (1, length, ...). Matrices of rows serve too.

    A row is live if the mask keeps it or it predicts a label. The others among the packed rows fill the
    bucket, or keep a window's distances. They are a document of their own, and their gradient is zero.
    """

    kept: Tensor
    """The script's mask, as booleans."""
    live: Tensor
    rows: Tensor
    """Where each packed row lies among batch * width."""
    is_filler: Tensor
    targets: Tensor
    """As `rows`, but one past the end for a filler."""
    segments: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, kept: Tensor, live: Tensor, carried: Tensor, length: int) -> "Packing":
        """`carried` rows stay in order, and the first of the others make up `length`."""
        batch, width = kept.shape
        rows = carried.flatten().to(torch.uint8).argsort(descending=True, stable=True)[:length]
        is_filler = ~live.flatten()[rows]
        of_queries = (rows // width).int().masked_fill_(is_filler, batch)
        of_keys = of_queries.masked_fill(~(kept.flatten()[rows] | is_filler), -1)
        reuse.declare_constant(of_queries, of_keys)
        targets = rows.masked_fill(is_filler, batch * width)
        return cls(kept, live, rows, is_filler, targets, (of_queries[None], of_keys[None]))

    @property
    def length(self) -> int:
        return self.rows.shape[0]

    def is_padded(self, x: Tensor) -> bool:
        """Positions and RoPE's tables may have one row that serves the whole batch."""
        batch, width = self.kept.shape
        return x.ndim > 1 and x.shape[1] == width and x.shape[0] in (1, batch)

    def padded_shape(self, packed: Tensor) -> tuple[int, ...]:
        if packed.shape[0] == self.length:
            return self.kept.numel(), *packed.shape[1:]
        return *self.kept.shape, *packed.shape[2:]

    def gather(self, x: Tensor) -> Tensor:
        if x.shape[0] == self.kept.numel():
            return x.index_select(0, self.rows)
        if x.shape[0] < self.kept.shape[0]:
            return x.index_select(1, self.rows % x.shape[1])
        return x.flatten(0, 1).unsqueeze(0).index_select(1, self.rows)

    def clear_fillers(self, packed: Tensor, value: int = 0) -> Tensor:
        """In place."""
        trailing = packed.ndim - (1 if packed.shape[0] == self.length else 2)
        return packed.masked_fill_(self.is_filler.view(-1, *[1] * trailing), value)

    def spread(self, packed: Tensor) -> Tensor:
        """With zeros in the rows that are not live."""
        rows = packed if packed.shape[0] == self.length else packed[0]
        padded = rows.new_zeros((self.kept.numel() + 1, *rows.shape[1:])).index_copy_(0, self.targets, rows)
        return padded[:-1].view(self.padded_shape(packed))

    def without_live_rows(self, x: Tensor) -> Tensor:
        live = self.live.flatten() if x.shape[0] == self.kept.numel() else self.live
        return x.masked_fill(live.view(*live.shape, *[1] * (x.ndim - live.ndim)), 0)

    def packed_mask(self, mask_rule: MaskRule, dtype: torch.dtype) -> LazyMask:
        # Under an additive mask, a batch is packed only if every live row sees a key.
        mask_rule = replace(mask_rule, segments=self.segments, sees_itself=dtype != torch.bool)
        return lazy_mask(mask_rule, (1, 1, self.length, self.length), dtype, self.kept.device)

    def padded_mask(self, mask_rule: MaskRule, dtype: torch.dtype) -> LazyMask:
        (batch, width), of_keys = self.kept.shape, self.kept.int() - 1
        mask_rule = replace(mask_rule, segments=(torch.zeros_like(of_keys), of_keys))
        return lazy_mask(mask_rule, (batch, 1, width, width), dtype, self.kept.device)


def sees_a_key(kept: Tensor, left: int | None) -> Tensor:
    """Whether a token is kept at each position, or at most `left` before it."""
    counts = kept.cumsum(1)
    return counts > (0 if left is None else F.pad(counts, (left + 1, 0))[:, : kept.shape[1]])


def spans(live: Tensor) -> Tensor:
    """Each row of the batch, from its first live token to its last."""
    before = live.cumsum(1)
    return live | ((before > 0) & (before < before[:, -1:]))
