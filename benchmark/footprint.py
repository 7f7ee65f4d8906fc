"""Counts the kernel-level calls and the peak memory of a training step, on fake tensors: no device is needed.

    python -m benchmark.footprint

These are counts and a model of the allocator with no fragmentation, not speed figures.
"""

import contextlib
import copy
import weakref
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

import flag_gems
from benchmark.llama_step import LLAMA_3_2_1B
from flag_gems.backends import named_target
from flag_gems.functional.tracing import example
from flag_gems.integrations.lazy_tensor import LazyTensor
from flag_gems.ops.catalog import OPS
from flag_gems.ops.forms import form
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline, Plan
from flag_gems.runtime.planning import make_plan

BATCH, LENGTH = 4, 4096
_OVERLOADS = {overload: op for op in OPS.values() for overload in op.aten}


class Footprint(TorchDispatchMode):
    """With `planned`, a call that we serve counts as its launches on an H100, and adds its scratch."""

    def __init__(self, planned: bool) -> None:
        super().__init__()
        self.calls = self.live = self.peak = 0
        self.plans: list[tuple[str, Plan]] = []
        self._planned = planned
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not isinstance(tensor, LazyTensor):
                self._track(tensor.untyped_storage())
        name, scratch = function.__name__.removesuffix(".default"), 0
        moves_nothing = function.is_view or name == "_unsafe_view" or "empty" in name
        if plan := self._planned and _plan(function.namespace, name, args, kwargs or {}):
            self.plans.append((name, plan))
            self.calls += len(plan.launches)
            returned = {spec.slot for spec in tree_leaves(plan.outputs) if spec}
            scratch = sum(buffer.nbytes for buffer in plan.buffers if buffer.slot not in returned)
        elif function.namespace in ("aten", "flag_gems") and not moves_nothing:
            self.calls += 1
        self.peak = max(self.peak, self.live + scratch)
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live -= size


def _plan(namespace: str, name: str, args: Any, kwargs: Any) -> Plan | None:
    if namespace == "flag_gems":
        op = OPS[name]
    elif namespace == "aten" and name in _OVERLOADS:
        op = form(_OVERLOADS[name], name)
    else:
        return None
    with contextlib.suppress(Decline):
        return make_plan(op, *tree_map(example, (args, kwargs)), Conditions(named_target("sm_90")))
    if namespace == "flag_gems":
        raise RuntimeError(f"{name} has no plan on sm_90, so its scratch memory is unknown")
    return None


def training_step(enabled: bool, layers: int = 16, optimizer: bool = True) -> Footprint:
    """Llama-3.2-1B in bf16, with AdamW's state already made."""
    config = LlamaConfig(**copy.deepcopy(LLAMA_3_2_1B) | {"num_hidden_layers": layers}, use_cache=False)
    scope = flag_gems.use_gems(policy="triton") if enabled else contextlib.nullcontext()
    footprint = Footprint(planned=enabled)
    with scope, FakeTensorMode(allow_non_fake_inputs=True), torch.device(flag_gems.device), footprint:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).train()
        tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long)
        adam = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=True)
        for parameter in model.parameters():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.tensor(1.0, device="cpu"), **moments}
        footprint.calls, footprint.peak, footprint.plans = 0, 0, []
        # On real tensors transformers sees that the mask is causal and passes none. On fake ones it cannot.
        with mock.patch.object(modeling_llama, "create_causal_mask", return_value=None):
            output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        if optimizer:
            adam.step()
    return footprint


def calls_per_layer(enabled: bool) -> int:
    one, two = (training_step(enabled, layers, optimizer=False).calls for layers in (1, 2))
    return two - one


if __name__ == "__main__":
    print(f"Llama-3.2-1B, {BATCH} x {LENGTH} tokens, bf16, on fake tensors")
    for label, enabled in (("PyTorch", False), ("flag_gems", True)):
        peak = training_step(enabled).peak / 2**30
        print(f"{label:10} {calls_per_layer(enabled):4} calls a layer, {peak:5.1f} GiB at the peak")
