"""Fuses a model's output layer with its cross-entropy, and still gives the logits to whoever reads them."""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from flag_gems.functional.tracing import autocast, obstacle
from flag_gems.integrations import swaps
from flag_gems.integrations.logits import Logits, Projection
from flag_gems.integrations.postponed import why_not_skippable
from flag_gems.integrations.swaps import Fusion
from flag_gems.runtime import calls

OPS = frozenset(["cross_entropy"])

fused_loss: bool | None = None
"""What `enable()` was given."""

_LEAST_ROUTED_LOGITS = 2**22
_MOST_READS_IN_A_ROW = 3
"""A script that reads the logits at every step would pay for their product twice."""


class _Reads:
    def __init__(self) -> None:
        self.in_a_row, self.last_was_read = 0, False

    def begin_step(self) -> None:
        self.in_a_row = self.in_a_row + 1 if self.last_was_read else 0
        self.last_was_read = self.in_a_row >= _MOST_READS_IN_A_ROW

    def note(self) -> None:
        self.last_was_read = True


_reads: weakref.WeakKeyDictionary[nn.Module, _Reads] = weakref.WeakKeyDictionary()


def _path_to(model: nn.Module, head: nn.Module) -> list[nn.Module]:
    paths = [[child] for child in model.children()]
    for path in paths:
        if path[-1] is head:
            return path
        paths += [[*path, child] for child in path[-1].children()]
    return [head]


def _obstacle(model: Any) -> str | None:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return "its output layer is not a plain nn.Linear"
    # FSDP's hooks free the weight as soon as the layer returns, which is before the loss.
    reasons = filter(None, map(why_not_skippable, _path_to(model, head)))
    return next((f"its output layer {reason}" for reason in reasons), None)


def _thread() -> int:
    """Another thread may call the output layer while it is lent to this one."""
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


class _TracedHead:
    def __init__(self, head: nn.Module, forward: Callable[[Tensor], Any]) -> None:
        self._head, self.forward = head, forward

    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def _lend(model: nn.Module, head: nn.Module, forward: Callable[[Tensor], Any]) -> Callable[[], object]:
    """Gives the output layer another `forward`, and returns what undoes that."""
    if not torch.compiler.is_compiling():
        head.forward = forward
        return lambda: vars(head).pop("forward", None)
    # Dynamo in torch 2.11 cannot remove an attribute again, so a trace replaces the whole layer.
    siblings: dict[str, Any] = [model, *_path_to(model, head)][-2]._modules
    lent = {name: head for name, child in siblings.items() if child is head}
    siblings.update({name: _TracedHead(head, forward) for name in lent})
    return lambda: siblings.update(lent)


def _run(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    mode = model.__dict__.get(swaps.MARK, fused_loss)
    compiling = torch.compiler.is_compiling()
    wanted = swaps.is_wanted("cross_entropy", model) and kwargs.get("labels") is not None
    if not wanted or mode is False or (compiling and not mode) or _obstacle(model):
        return original(model, *args, **kwargs)

    head, training, thread = model.get_output_embeddings(), torch.is_grad_enabled(), _thread()
    reads = None if mode or not training else _reads.setdefault(model, _Reads())
    if reads:
        reads.begin_step()

    def project(x: Tensor) -> Any:
        tokens = x.numel() // max(head.in_features, 1)
        small = calls.settings.routed and not mode and tokens * head.out_features < _LEAST_ROUTED_LOGITS
        if thread != _thread() or small or x.ndim < 2 or obstacle((x, head.weight)):
            return nn.Linear.forward(head, x)
        # With few tokens, the copy of the weight that late reading needs is larger than the logits.
        pays = not calls.settings.routed or tokens > head.in_features
        chunked = training and (reads is None or (pays and not reads.last_was_read))
        hidden, weight, bias = autocast(x, head.weight, head.bias)
        return Logits(Projection(hidden, weight, bias, chunked, torch.is_grad_enabled()))

    def returned(logits: Logits) -> Tensor | None:
        if logits.is_made or not training:
            return logits.value()
        return logits.lazily(reads.note) if reads else None

    give_back = _lend(model, head, project)
    try:
        outputs = original(model, *args, **kwargs)
    finally:
        give_back()
    return tree_map_only(Logits, returned, outputs)


def loss_fusion(owner: type, forward: Callable[..., Any]) -> Fusion | None:
    if not hasattr(owner, "get_output_embeddings") or "labels" not in inspect.signature(forward).parameters:
        return None
    return Fusion(owner, "forward", OPS, "output layer with cross-entropy", _run, _obstacle)
