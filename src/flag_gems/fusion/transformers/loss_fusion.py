"""Fuses a model's output layer with its cross-entropy, and still gives the logits to whoever reads them."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import comm
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.backends import active_backend
from flag_gems.fusion import account, bypass, choices, swaps
from flag_gems.fusion.sites import Site
from flag_gems.fusion.transformers import adapter, heads, lazy_tensor
from flag_gems.fusion.transformers.logits import Logits, Postponed, Projection
from flag_gems.fusion.transformers.logits_flow import flow_of
from flag_gems.fusion.unpadding import models
from flag_gems.fusion.unpadding import state as unpadding
from flag_gems.fusion.unpadding.padded import Padded
from flag_gems.ops.loss.cross_entropy_ops import cross_entropy_op
from flag_gems.runtime import calls, policy
from flag_gems.runtime.torch_adapter import tree_map_only
from flag_gems.runtime.tracing import autocast, constant_when_traced, obstacle

DESCRIPTION = "output layer with cross-entropy"
UNWANTED = "fused_loss is False"
UNLABELLED = "pass `labels=` to fuse the loss"

_SKIPPED = ("torch.tanh", "torch.nn.functional.cross_entropy", nn.Linear)
"""What a model itself may call for logits that are never made."""
_READ = "the script reads `logits`, so they are computed too"
_FEW_TOKENS = "it has no more tokens than its hidden size, so the logits are small"


class _Reads:
    def __init__(self) -> None:
        self.in_a_row, self.last_was_read = 0, False
        self.site: Site | None = None

    def begin_step(self) -> None:
        self.in_a_row = self.in_a_row + 1 if self.last_was_read else 0
        self.last_was_read = self.in_a_row >= policy.MOST_LOGIT_READS_IN_A_ROW

    def record(self) -> None:
        self.last_was_read = True
        if self.site:
            self.site.reason = self.site.reason or _READ


_reads = WeakIdKeyDictionary()
"""By model, and then by device, since `DataParallel` runs a replica on each."""


def why_not_fusable(forward: Callable[..., Any], model: Any) -> str | None:
    path = heads.path_to(model, model.get_output_embeddings())
    if reason := heads.why_not(path) or bypass.why_not(_SKIPPED):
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


def _ignore() -> None:
    """With `fused_loss=True` no reading changes the next step."""


def _refuse(model: nn.Module, reason: str, required: bool) -> None:
    if torch.compiler.is_compiling():
        return
    account.note(model, DESCRIPTION, reason)
    if reason != UNWANTED:
        calls.fall_back(cross_entropy_op, reason, by_policy=not required)
        if required:
            warnings.warn(
                f"fused_loss=True, but the loss of {type(model).__name__} is not fused: {reason}",
                stacklevel=7,
            )


class _Call:
    """One call of a model with labels. Its `forward` is lent to the output layer."""

    def __init__(self, model: Any, required: bool) -> None:
        self._model, self._head, self._required = model, model.get_output_embeddings(), required
        self._forward = None if heads.is_plain(self._head) else self._head.forward
        self._thread, self._is_training = _thread(), torch.is_grad_enabled()
        self._outer = None if torch.compiler.is_compiling() else unpadding.thread.call
        """The same call, as the skipping of padding knows it."""
        self.reads: _Reads | None = None
        self.has_loss = False
        self.why_unfused = "its logits are used before the loss"
        self.why_held: str | None = None
        """Why the logits are computed whole, so that only the cross-entropy is fused."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._forward or functools.partial(nn.Linear.forward, self._head)
        if self._thread != _thread() or args or kwargs or not isinstance(x, Tensor):
            return own(x, *args, **kwargs)
        base = self._head if self._forward is None else heads.base_of(self._head)
        tokens = x.numel() // max(base.in_features, 1)
        # The logits of a packed call have rows that only the padded pass could give.
        weighs_size = calls.settings.weighs_speed and not self._required and type(x) is not Padded
        if x.ndim < 2 or (weighs_size and tokens * base.out_features < policy.LEAST_LOGITS):
            self.why_unfused = "too small to gain"
            return own(x)
        self.why_held = self._why_held(x, has_few_tokens=weighs_size and tokens <= base.in_features)
        if self._forward is None:
            return self._linear(x, base.weight, base.bias)
        with heads.Projecting(self._linear, base.out_features):
            logits = own(x)
        account.forget(self._head)  # An adapter on it is a part of this fusion.
        return logits

    def _why_held(self, x: Tensor, has_few_tokens: bool) -> str | None:
        if not self._is_training:
            return "with no gradient, the logits are returned"
        if self._required:
            return None
        if self.reads is None:
            by_device = _reads.setdefault(account.family_of(self._model), {})
            self.reads = by_device.setdefault(x.device, _Reads())
            self.reads.begin_step()
        # The copy of the weight that late reading needs would be larger than the logits.
        if has_few_tokens:
            return _FEW_TOKENS
        return _READ if self.reads.last_was_read else None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if _is_distributed(weight) and not torch.compiler.is_compiling():
            return self._sharded_linear(x, weight, bias)
        is_detached = self._is_training != torch.is_grad_enabled()
        dense = (weight,) if type(x) is Padded and self._outer else (x, weight)
        if reason := "a hook turns its gradient off" if is_detached else obstacle(dense):
            self.why_unfused = reason
            return F.linear(x, weight, bias)
        return self._postponed(x, weight, bias)

    def _sharded_linear(self, x: Any, weight: Any, bias: Any) -> Any:
        from flag_gems.fusion.transformers import sharded_head

        # Ranks must agree on their collectives, so what one rank's script reads decides nothing.
        self.why_held = None if self.why_held == _READ else self.why_held
        weighs_size = calls.settings.weighs_speed and not self._required
        if reason := self.why_held or sharded_head.why_not(self._head, x, weight, weighs_size):
            self.why_unfused = reason
            return F.linear(x, weight, bias)
        return sharded_head.Replicated(x, weight, bias, self._postponed)

    def _postponed(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Logits:
        # With `patch` alone nobody has chosen a policy, and the default one holds.
        is_alone = not (torch.compiler.is_compiling() or calls.settings.patched)
        weighs_speed = is_alone and active_backend().needs_evidence
        hidden, matrix, bias = autocast(x, weight, bias)
        needs_no_copy = matrix is not weight
        if type(hidden) is Padded and self._outer:
            hidden = self._outer.for_the_loss(hidden)
            needs_no_copy = needs_no_copy or self._outer.vouches_for(weight)
        on_read = self.reads.record if self.reads else _ignore
        options = {"owns_weight": needs_no_copy} | options
        chunked = self.why_held is None
        return Logits(
            Projection(hidden, matrix, bias, chunked, weighs_speed, on_read, self._on_loss, **options)
        )

    def _on_loss(self) -> None:
        self.has_loss = True


def _is_distributed(x: Tensor) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _run(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _with_fused_loss(original, model, *args, **kwargs)
    return models.run(functools.partial(_with_fused_loss, original), model, *args, **kwargs)


def _with_fused_loss(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = model.__dict__.get(choices.MARK, choices.fused_loss)
    compiling, has_labels = torch.compiler.is_compiling(), kwargs.get("labels") is not None
    is_training = not compiling and model.training and torch.is_grad_enabled()
    wanted = "cross_entropy" in choices.ops_for(model) and (has_labels or is_training)
    if not wanted or (compiling and not mode) or (head := model.get_output_embeddings()) is None:
        return original(model, *args, **kwargs)
    if not has_labels:
        account.note(model, DESCRIPTION, UNWANTED if mode is False else UNLABELLED, account.EVALUATION)
        return original(model, *args, **kwargs)
    if reason := UNWANTED if mode is False else why_not_fusable(original, model):
        _refuse(model, reason, bool(mode))
        return original(model, *args, **kwargs)

    call = _Call(model, bool(mode))
    give_back = heads.lend(model, head, call.forward)
    try:
        outputs = original(model, *args, **kwargs)
    finally:
        give_back()
    if not call.has_loss:
        _refuse(model, call.why_held or call.why_unfused, bool(mode) and not call.why_held)
    elif not compiling:
        site = account.note(model, DESCRIPTION, call.why_held)
        if call.reads:
            call.reads.site = site
        if outer := unpadding.thread.call:
            outer.has_fused_loss = call.why_held in (None, _FEW_TOKENS)
    return tree_map_only(Postponed, lambda logits: logits.returned(wanted=not mode), outputs)


def is_for(model: Any) -> bool:
    return takes_labels(type(model)) and model.get_output_embeddings() is not None


def swaps_for(model: nn.Module) -> Iterator[swaps.Swap]:
    for module in model.modules():
        if swap := install(type(module)):
            swap.rebind(module)
            yield swap
            yield from filter(None, [swaps.swap_of(comm, "gather", lambda: lazy_tensor.gather)])


def swaps_for_padding(model: nn.Module) -> Iterator[swaps.Swap]:
    """On every model of transformers' in it. A method has one swap, so this one serves the loss too."""
    for module in model.modules():
        if isinstance(module, adapter.model_class() or ()):
            run = _run if takes_labels(type(module)) else models.run
            if swap := swaps.swap_of(type(module), "forward", lambda run=run: run):  # type: ignore[misc]
                swap.rebind(module)
                yield swap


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
