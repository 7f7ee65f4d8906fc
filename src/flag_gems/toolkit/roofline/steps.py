"""One step of Llama-3.2-1B in bf16, as transformers runs it, followed on fake tensors."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from flag_gems.backends import Target, active_backend
from flag_gems.dispatch.activation import use_gems
from flag_gems.fusion.transformers.lazy_tensor import LazyTensor
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline, Plan
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.torch_adapter import FakeTensorMode, TorchDispatchMode, tree_leaves, tree_map
from flag_gems.runtime.tracing import example
from flag_gems.templates.forms import form

# Follows the calls and the live memory of code that runs on fake tensors.

aten = torch.ops.aten

_MOVES_NOTHING = ("_unsafe_view", "_local_scalar_dense", "promote_types")
_OVERLOADS = {overload: op for op in OPS.values() for overload in op.aten}


@dataclass(frozen=True)
class Call:
    name: str
    shapes: str
    plan: Plan | None
    """None for a call that is left to PyTorch, which is taken to be one launch."""

    @property
    def launches(self) -> int:
        return len(self.plan.launches) if self.plan else 1


class Footprint(TorchDispatchMode):
    """With a `target`, each call that we serve is planned for it, and its scratch buffers count too."""

    def __init__(self, target: Target | None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.live = self.peak = 0
        self._target = target
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def restart(self) -> None:
        self.calls, self.peak = [], self.live

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not isinstance(tensor, LazyTensor):
                self._track(tensor.untyped_storage())
        name, scratch = function.__name__.removesuffix(".default"), 0
        is_free = function.is_view or torch.Tag.inplace_view in function.tags or "empty" in name
        if function.namespace in ("aten", "flag_gems") and not is_free and name not in _MOVES_NOTHING:
            if plan := self._plan(function, name, args, kwargs, result):
                returned = {spec.slot for spec in tree_leaves(plan.outputs) if spec}
                scratch = sum(buffer.nbytes for buffer in plan.buffers if buffer.slot not in returned)
            self.calls.append(Call(name, _shapes(args, result), plan))
        self.peak = max(self.peak, self.live + scratch)
        return result

    def _plan(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> Plan | None:
        if self._target is None:
            return None
        if function is aten.clone.default:  # PyTorch composes these two from ops of ours.
            name, args, kwargs = "copy_", (result, args[0]), {}
        elif function is aten.embedding.default:
            touched = args[0][: args[1].numel()]  # Or the whole table would count as read.
            name, args = "index.Tensor", (touched, [args[1]])
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        (args, kwargs), conditions = tree_map(example, (args, kwargs)), Conditions(self._target)
        if function.namespace == "flag_gems":
            return make_plan(OPS[name], args, kwargs, conditions)
        if name in _OVERLOADS:
            with contextlib.suppress(Decline):
                return make_plan(form(_OVERLOADS[name], name), args, kwargs, conditions)
        return None

    def _track(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live -= size


def _shapes(args: Any, result: Any) -> str:
    if args and isinstance(args[0], list) and len(args[0]) > 3:
        return f"{len(args[0])} tensors"
    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)] or tree_leaves(result)
    return ", ".join("x".join(map(str, x.shape)) or "1" for x in tensors[:2])


# One step of Llama-3.2-1B in bf16, as transformers runs it.

LLAMA_3_2_1B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
BATCH, LENGTH = 4, 4096


@contextlib.contextmanager
def _fake_llama(target: Target | None, layers: int) -> Iterator[tuple[Any, Footprint]]:
    """With no `target`, stock PyTorch."""
    config = LlamaConfig(**copy.deepcopy(LLAMA_3_2_1B) | {"num_hidden_layers": layers})
    footprint = Footprint(target)
    with (
        use_gems(policy="triton") if target else contextlib.nullcontext(),
        # On real tensors transformers sees that the mask is causal and passes none. On fake ones it cannot.
        mock.patch.object(modeling_llama, "create_causal_mask", return_value=None),
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.device(active_backend().device),
        footprint,
    ):
        yield AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), footprint


def training(target: Target | None, layers: int = 16, update: bool = True) -> Footprint:
    """Forward, backward, and AdamW as PyTorch runs it by default on a GPU, with its state already made."""
    with _fake_llama(target, layers) as (model, footprint):
        tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long)
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, foreach=True)
        for parameter in model.parameters():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.tensor(1.0, device="cpu"), **moments}
        footprint.restart()
        output = model(input_ids=tokens, labels=tokens, use_cache=False)
        output.loss.backward()
        if update:
            optimizer.step()
    return footprint


def decoding(target: Target | None, layers: int = 16) -> Footprint:
    """One greedy token for each sequence, after LENGTH others."""
    with _fake_llama(target, layers) as (model, footprint), torch.no_grad():
        tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long)
        prompt = model.eval()(input_ids=tokens, use_cache=True, logits_to_keep=1)
        cache = {name: value for name, value in prompt.items() if name != "logits"}
        footprint.restart()
        model(input_ids=tokens[:, :1], **cache).logits.argmax(-1)
    return footprint


STEPS = {"training": training, "decoding": decoding}
