"""The outputs of a packed call, which have stock's values and gradients at masked positions too.

A gradient at live rows goes through the packed layers. The rest of it gathers at one node, which lies between
the outputs and the weights, and takes it through the padded pass. Nearly always there is none.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion.transformers.lazy_tensor import LazyTensor
from flag_gems.fusion.unpadding.padded import Padded, Slot, is_unread
from flag_gems.fusion.unpadding.tape import Tape


class _Pending:
    """The gradients that await the padded pass."""

    def __init__(self, tape: Tape, inputs: list[Tensor]) -> None:
        self._inputs = list(map(id, inputs))
        self.grads: dict[Slot, Tensor] = {}
        self._tape = weakref.ref(tape)
        self._kept: Tape | None = tape
        """A loss that outlives its backward pass must not keep the tape's copies alive."""

    def read(self, tape: Tape, slot: Slot) -> Tensor:
        self._kept = tape
        return tape.value(slot)

    def backward(self) -> Any:
        grads, self.grads, tape = self.grads, {}, self._tape()
        if tape is None or not (grads or tape.is_answered):
            self._kept = None
        return tape.backward(grads, self._inputs) if tape and grads else [None] * len(self._inputs)


class _PaddedPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: _Pending, *inputs: Tensor) -> Tensor:
        ctx.pending = pending
        ctx.set_materialize_grads(False)
        return inputs[0].new_empty(0) if inputs else torch.empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        return None, *ctx.pending.backward()


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, link: Tensor, pending: _Pending, slot: Slot, make: Callable[[], Tensor]
    ) -> Any:
        ctx.pending, ctx.slot, ctx.packing = pending, slot, None if x is None else x.rows.packing
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is not None and not is_unread(grad):
            ctx.pending.grads[ctx.slot] = ctx.packing.without_live_rows(grad) if ctx.packing else grad
        return grad if ctx.packing else None, None, None, None, None


class Outputs:
    """It serves one call, and must not outlive it."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._links: dict[int, tuple[Tensor, _Pending]] = {}

    def of(self, x: Padded) -> Tensor:
        """The same tensor, as the script may have it."""
        return self._output(x, x.rows.slot, lambda read: Padded.of(replace(x.rows, owner=None, compute=read)))

    def postponed(self, slot: Slot, like: Tensor) -> Tensor:
        """A result that only the padded pass gives."""
        return self._output(None, slot, lambda read: LazyTensor(read, like.shape, like.dtype, like.device))

    def _output(self, x: Padded | None, slot: Any, make: Callable[[Callable[[], Tensor]], Tensor]) -> Tensor:
        if (count := self.tape.input_count) not in self._links:
            pending = _Pending(self.tape, inputs := self.tape.differentiable())
            self._links[count] = _PaddedPass.apply(pending, *inputs), pending
        link, pending = self._links[count]
        self.tape.exposed.add(slot)
        read = functools.partial(pending.read, self.tape, slot)
        return _Output.apply(x, link, pending, slot, functools.partial(make, read))
