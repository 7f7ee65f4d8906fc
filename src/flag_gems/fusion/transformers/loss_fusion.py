"""Fuses a model's output layer with its cross-entropy, and still gives the logits to whoever reads them."""

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from flag_gems.backends import active_backend
from flag_gems.fusion import account, bypass, choices, swaps
from flag_gems.fusion.linear_loss import LEAST_ROUTED_LOGITS
from flag_gems.fusion.sites import Site
from flag_gems.fusion.transformers import adapter
from flag_gems.fusion.transformers.logits import Logits, Projection
from flag_gems.fusion.transformers.logits_flow import flow_of
from flag_gems.ops.loss.cross_entropy_ops import cross_entropy_op
from flag_gems.runtime import calls
from flag_gems.runtime.tracing import autocast, constant_when_traced, obstacle

DESCRIPTION = "output layer with cross-entropy"
UNWANTED = "fused_loss is False"

_SKIPPED = ("torch.tanh", "torch.nn.functional.cross_entropy")
"""What a model itself may call on logits that are never made."""
_MOST_READS_IN_A_ROW = 3
"""A script that reads the logits at every step would pay for their product twice."""


class _Reads:
    def __init__(self) -> None:
        self.in_a_row, self.last_was_read = 0, False

    def begin_step(self) -> None:
        self.in_a_row = self.in_a_row + 1 if self.last_was_read else 0
        self.last_was_read = self.in_a_row >= _MOST_READS_IN_A_ROW

    def record(self) -> None:
        self.last_was_read = True


_reads: weakref.WeakKeyDictionary[nn.Module, _Reads] = weakref.WeakKeyDictionary()


def _path_to(model: nn.Module, head: nn.Module) -> list[tuple[str, nn.Module]]:
    paths = [[named] for named in model.named_children()]
    for path in paths:
        if path[-1][1] is head:
            return path
        paths += [[*path, named] for named in path[-1][1].named_children()]
    return []


def why_not_fusable(forward: Callable[..., Any], model: Any) -> str | None:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or not (path := _path_to(model, head)):
        return "its output layer is not a plain nn.Linear"
    # FSDP's hooks free the weight as soon as the layer returns, which is before the loss.
    if reason := next(filter(None, (bypass.why_watched(layer) for _, layer in path)), None):
        return f"its output layer {reason}"
    if reason := bypass.why_not(_SKIPPED, (head,)):
        return reason
    reason, calls_loss_function = _flow(forward, tuple((name, type(layer)) for name, layer in path))
    if reason or not calls_loss_function:
        return reason or bypass.why_not((nn.CrossEntropyLoss,))
    if not _is_known_loss(loss_function := model.loss_function):
        return "its loss function is not transformers' own"
    return bypass.why_not((loss_function,))


@constant_when_traced
def _is_known_loss(function: Any) -> bool:
    return adapter.is_function(function, *adapter.LOSSES)


@constant_when_traced
def _flow(forward: Callable[..., Any], path: tuple[tuple[str, Any], ...]) -> tuple[str | None, bool]:
    """Why the logits cannot be postponed, and whether they go to the model's `loss_function`."""
    methods = [forward, *(swaps.original(kind.forward) for _, kind in path[:-1])]
    if all(map(inspect.isfunction, methods)):
        flows = [flow_of(method, name) for method, (name, _) in zip(methods, path, strict=True)]
        if not any(flow.escapes for flow in flows):
            return None, flows[0].calls_loss_function
    return "its logits go to code that we do not know", False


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
        head.forward, vars(forward)["is_lent"] = forward, True
        return lambda: vars(head).pop("forward", None)
    # Dynamo in torch 2.11 cannot remove an attribute again, so a trace replaces the whole layer.
    siblings: dict[str, Any] = [("", model), *_path_to(model, head)][-2][1]._modules
    lent = {name: head for name, child in siblings.items() if child is head}
    siblings.update({name: _TracedHead(head, forward) for name in lent})
    return lambda: siblings.update(lent)


def _ignore() -> None:
    """With `fused_loss=True` no reading changes the next step."""


def _note(model: nn.Module, reason: str | None, required: bool) -> None:
    if torch.compiler.is_compiling():
        return
    account.record(model, [Site([(DESCRIPTION, "")], reason)])
    if reason and reason != UNWANTED:
        calls.fall_back(cross_entropy_op, reason, by_policy=not required)
        if required:
            warnings.warn(
                f"fused_loss=True, but the loss of {type(model).__name__} is not fused: {reason}",
                stacklevel=4,
            )


def _run(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = model.__dict__.get(choices.MARK, choices.fused_loss)
    compiling = torch.compiler.is_compiling()
    wanted = "cross_entropy" in choices.ops_for(model) and kwargs.get("labels") is not None
    if not wanted or (compiling and not mode) or model.get_output_embeddings() is None:
        return original(model, *args, **kwargs)
    if reason := UNWANTED if mode is False else why_not_fusable(original, model):
        _note(model, reason, bool(mode))
        return original(model, *args, **kwargs)

    head, training, thread = model.get_output_embeddings(), torch.is_grad_enabled(), _thread()
    reads = None if mode or not training else _reads.setdefault(model, _Reads())
    if reads:
        reads.begin_step()

    # With `patch` alone nobody has chosen a policy, and the default one holds.
    routed = not compiling and not calls.settings.patched and active_backend().needs_evidence

    projections: list[Projection] = []
    reasons = ["its logits are used before the loss"]

    def project(x: Tensor) -> Any:
        tokens = x.numel() // max(head.in_features, 1)
        small = calls.settings.routed and not mode and tokens * head.out_features < LEAST_ROUTED_LOGITS
        reason = "too small to gain" if small or x.ndim < 2 else obstacle((x, head.weight))
        if thread != _thread() or reason:
            reasons.append(reason or reasons[-1])
            return nn.Linear.forward(head, x)
        # With few tokens, the copy of the weight that late reading needs is larger than the logits.
        pays = not calls.settings.routed or tokens > head.in_features
        chunked = training and (reads is None or (pays and not reads.last_was_read))
        hidden, weight, bias = autocast(x, head.weight, head.bias)
        projections.append(
            Projection(hidden, weight, bias, chunked, routed, reads.record if reads else _ignore)
        )
        return Logits(projections[-1])

    give_back = _lend(model, head, project)
    try:
        outputs = original(model, *args, **kwargs)
    finally:
        give_back()
    _note(model, None if any(each.has_loss for each in projections) else reasons[-1], bool(mode))
    return tree_map_only(Logits, lambda logits: logits.returned(wanted=reads is not None), outputs)


def is_for(model: Any) -> bool:
    return takes_labels(type(model)) and model.get_output_embeddings() is not None


def install(kind: type) -> swaps.Swap | None:
    """On a class of models that take labels."""
    if swap := swaps.swap_of(kind, "forward", lambda: _run) if takes_labels(kind) else None:
        swap.install()
    return swap


_last_found: tuple[list[tuple[type, Any]], list[swaps.Swap]] = ([], [])
"""The classes with their methods, and their swaps."""


def install_on_loaded_models() -> None:
    global _last_found
    kinds = [base] if (base := adapter.model_class()) else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    if (methods := [(kind, kind.forward) for kind in kinds]) != _last_found[0]:
        _last_found = methods, list(filter(None, map(install, kinds)))
    for swap in _last_found[1]:
        swap.install()


def takes_labels(kind: Any) -> bool:
    if not hasattr(kind, "get_output_embeddings"):
        return False
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and "labels" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
