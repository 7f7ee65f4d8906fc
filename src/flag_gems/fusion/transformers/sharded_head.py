"""The fused loss of an output layer whose vocabulary is split among ranks.

Tensor parallelism gathers the logits on every rank. This gathers the weight instead, and each rank takes its
share of the tokens. All collectives are in the forward pass, so a rank may read the logits by itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from flag_gems.fusion import bypass
from flag_gems.fusion.transformers.logits import Logits, Postponed
from flag_gems.ops.loss import linear_ops
from flag_gems.ops.loss.reductions import MEAN, SUM
from flag_gems.runtime import policy


def why_not(head: nn.Module, x: Any, weight: DTensor, weighs_size: bool) -> str | None:
    is_colwise = weight.placements == (Shard(0),) and getattr(x, "placements", None) == (Replicate(),)
    if not (is_colwise and type(head) is nn.Linear and bypass.why_watched(head)):
        return "its output layer is distributed, but not as one column-wise nn.Linear"
    if weighs_size and x.numel() < policy.LEAST_TOKENS_PER_COLUMN * weight.shape[1] ** 2:
        return "too few tokens to repay gathering the weight"
    return None


class Replicated(Postponed):
    """Stands for the gathered logits in the hook that would gather them."""

    placements = (Replicate(),)

    def __init__(self, x: DTensor, weight: DTensor, bias: Any, postponed: Callable[..., Logits]) -> None:
        self._operands, self._postponed = (x, weight, bias), postponed

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DTensor  # transformers' hook asks.

    @functools.cached_property
    def _sharded(self) -> Any:
        return F.linear(*self._operands)

    def value(self) -> Tensor:
        return self.redistribute(placements=self.placements)

    def redistribute(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._sharded.redistribute(*args, **kwargs)

    def to_local(self) -> Logits:
        x, weight, bias = self._operands
        mesh = weight.device_mesh
        whole = weight.full_tensor(), None if bias is None else bias.full_tensor()
        sweep = functools.partial(_shared_sweep, mesh.get_group())
        return self._postponed(x.to_local(), *whole, sweep=sweep, owns_weight=mesh.size() > 1)


def _shared_sweep(
    group: Any,
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: None,
    grad: None,
    reduction: int,
    wanted: Sequence[bool],
    *options: Any,
    **settings: Any,
) -> linear_ops.Results:
    """`linear_ops.sweep`, with the same results on every rank."""
    own = slice(
        dist.get_rank(group), None, dist.get_world_size(group)
    )  # By turns, as prompts have no labels.
    share = x[own].contiguous(), linear_weight, bias, target[own].contiguous()
    loss, count, of_share, *others = linear_ops.sweep(*share, weight, grad, SUM, wanted, *options, **settings)
    of_x = None
    if of_share is not None:
        of_x = of_share.new_zeros(x.shape)
        of_x[own] = of_share
    for total in (loss, count, of_x, *others):
        if total is not None:
            dist.all_reduce(total, group=group)
    return loss / count if reduction == MEAN else loss, count, of_x, *others  # type: ignore[operator, return-value]
