"""LoRA adapters on one input: scale * dropout(x) @ down^T @ up^T.

Their down weights are stacked, so that without dropout one matmul serves them all. With it, only the masks
are saved. `weights` are each adapter's down and up weight in turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.linear.dropout import dropout_with_mask
from flag_gems.ops.linear.formats import Format, as_rows
from flag_gems.ops.linear.ops import adapter_gradients_op, attempt, cast_adapters_op, is_offered
from flag_gems.runtime.tracing import is_autocasting, obstacle


@dataclass(frozen=True)
class Adapter:
    layer: int
    """Its place among the layers on the input."""
    columns: slice
    """Where its hidden values lie among all the adapters'."""
    scale: float
    dropout: float = 0.0

    @property
    def factor(self) -> float:
        """On the hidden values, which are those of the masked input. So it has dropout's factor too."""
        return self.scale / (1 - self.dropout)


def _folded(adapters: Sequence[Adapter], dtype: torch.dtype) -> float | None:
    """The factor that all share, if it can go into the hidden values. In float16 those might overflow."""
    factor = adapters[0].factor
    return factor if dtype != torch.float16 and all(x.factor == factor for x in adapters) else None


def up_scales(adapters: Sequence[Adapter], dtype: torch.dtype) -> list[float]:
    """What `hidden_values` leaves for each adapter's second matmul to multiply by."""
    return [x.factor for x in adapters] if _folded(adapters, dtype) is None else [1.0] * len(adapters)


def add_adapter(base: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Under autograd, for a base layer that has already run."""
    hidden = F.linear(x if is_autocasting(x) else x.to(down.dtype), down)
    if hidden.dtype != base.dtype or obstacle((base, hidden, up)):
        return torch.add(base, F.linear(hidden, up), alpha=scale).to(base.dtype)
    return torch.addmm(as_rows(base), as_rows(hidden), up.T, alpha=scale).view(base.shape)


def cast_weights(weights: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """The down weights stacked, and each up weight, from one launch."""
    downs, ups = weights[::2], weights[1::2]
    if len(downs) == 1 and downs[0].dtype == dtype:
        return downs[0], list(ups)
    args, found = (list(downs), [] if ups[0].dtype == dtype else list(ups), dtype), None
    if is_offered(downs[0], dtype):  # However small, it costs the host no more than ATen's calls.
        found = attempt(cast_adapters_op, *args, weighs_speed=False)
    stacked, *cast_ups = found or cast_adapters_op.reference(*args)
    return stacked, cast_ups or list(ups)


def hidden_values(
    adapters: Sequence[Adapter], x: Tensor, downs: Tensor, stored_as: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """Those of all the adapters side by side, and the masks that dropout drew."""
    rows = as_rows(x).to(downs.dtype)
    hidden, masks = downs.new_empty((rows.shape[0], downs.shape[0])), []
    factor = 1 if (folded := _folded(adapters, downs.dtype)) is None else folded
    if not adapters[0].dropout:
        return torch.addmm(hidden, rows, downs.T, beta=0, alpha=factor, out=hidden), []
    # PyTorch's mask depends on the dtype that PEFT casts x to, but not on its values.
    is_cast = rows.dtype != stored_as
    drawn_for = torch.empty_like(rows, dtype=stored_as) if is_cast else rows
    for adapter in adapters:
        dropped, mask = dropout_with_mask(drawn_for, adapter.dropout)
        if is_cast:
            dropped = _masked(rows, mask, out=_in_memory_of(dropped, rows))
        own, alpha = hidden[:, adapter.columns], factor if is_cast else factor * (1 - adapter.dropout)
        torch.addmm(own, dropped, downs[adapter.columns].T, beta=0, alpha=alpha, out=own)
        masks.append(mask)
        del dropped
    return hidden, masks


def _in_memory_of(spent: Tensor, like: Tensor) -> Tensor:
    if spent.itemsize < like.itemsize or not like.numel():
        return torch.empty_like(like)
    return spent.view(-1).view(like.dtype)[: like.numel()].view(like.shape)


def _masked(x: Tensor, mask: Tensor, out: Tensor) -> Tensor:
    return torch.where(mask, x, x.new_zeros(()), out=out)


class Backward:
    """One backward pass. Call its methods in their order: the input's gradient is known before x is."""

    def __init__(
        self, adapters: Sequence[Adapter], saved: Sequence[Tensor], needs: Sequence[bool], dtype: torch.dtype
    ) -> None:
        """`dtype` is the weights' own."""
        self._adapters, self._needs, self._dtype = adapters, needs, dtype
        self._hidden, self._downs, *rest = saved
        self._ups, self._masks = rest[: len(adapters)], rest[len(adapters) :]
        self._scratch: Tensor | None = None
        self.found: list[Tensor | None] = [None] * len(needs)
        """The gradients of `weights`."""

    def through_ups(self, grads: Sequence[Any]) -> None:
        hidden = self._hidden
        self._used = [place for place, x in enumerate(self._adapters) if grads[x.layer] is not None]
        is_whole = len(self._used) == len(self._adapters)
        self._grad_hidden = (torch.empty_like if is_whole else torch.zeros_like)(hidden)
        scales = up_scales(self._adapters, hidden.dtype)
        for place in self._used:
            adapter, up = self._adapters[place], self._ups[place]
            grad, own = grads[adapter.layer].to(up.dtype), self._grad_hidden[:, adapter.columns]
            if self._needs[2 * place + 1]:
                args = grad, hidden[:, adapter.columns], up, own, adapter.factor, scales[place], self._dtype
                found = attempt(adapter_gradients_op, *args) if is_offered(grad, up.dtype) else None
                self.found[2 * place + 1] = adapter_gradients_op.reference(*args) if found is None else found
            else:
                torch.addmm(own, grad, up, beta=0, alpha=adapter.factor, out=own)

    def grad_input(self, format: Format, grad: Tensor, weight: Any) -> Tensor:
        """That of all the adapters, and of one of the layers."""
        if not self._masks:
            return format.grad_input_with_adapter(grad, weight, self._grad_hidden, self._downs)
        total = None
        for place in self._used:
            columns, mask = self._adapters[place].columns, self._masks[place]
            factors = self._grad_hidden[:, columns], self._downs[columns]
            if total is None:
                total = torch.mm(*factors)
                _masked(total, mask, out=total)
            else:
                total.addcmul_(torch.mm(*factors, out=self._scratch_like(total)), mask)
        return format.grad_input(grad, weight, None if total is None else total.to(grad.dtype))

    def through_downs(self, x: Tensor, may_overwrite: bool) -> None:
        if not (wanted := [place for place in self._used if self._needs[2 * place]]):
            return
        rows, grad_hidden = as_rows(x).to(self._downs.dtype), self._grad_hidden
        if not self._masks:
            stacked = (grad_hidden.T @ rows).to(self._dtype)
            for place in wanted:
                self.found[2 * place] = stacked[self._adapters[place].columns]
            return
        out = rows if may_overwrite and len(wanted) == 1 else self._scratch_like(rows)
        for place in wanted:
            dropped = _masked(rows, self._masks[place], out)
            self.found[2 * place] = grad_hidden[:, self._adapters[place].columns].T @ dropped

    def _scratch_like(self, x: Tensor) -> Tensor:
        self._scratch = torch.empty_like(x) if self._scratch is None else self._scratch
        return self._scratch
