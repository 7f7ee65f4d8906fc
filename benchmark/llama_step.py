"""One training step of Llama-3.2-1B with random weights: forward, backward and AdamW."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

import flag_gems
from benchmark.bench import Bench, Samples, spreads, why_absent
from benchmark.run_file import OURS, STOCK, Row
from flag_gems.runtime.baseline import Call
from flag_gems.toolkit.measure.check import WrongResult
from flag_gems.toolkit.measure.clocks import medians
from flag_gems.toolkit.roofline.steps import LLAMA_3_2_1B

BATCH, LENGTH = 4, 4096
TINY = LLAMA_3_2_1B | {
    "vocab_size": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}

# For each parameter's gradient. Rounding through all the layers stays below; a wrong kernel gives about 1.
_GRADIENT_LIMIT = 0.2


@dataclasses.dataclass(frozen=True)
class _Side:
    model: Any
    scope: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext


class _SelfTimed:
    def seconds(self, calls: Sequence[Call]) -> list[float]:
        return [call() for call in calls]


def random_llama(
    device: torch.device, sizes: dict[str, Any], dtype: torch.dtype, batch: int, length: int
) -> tuple[Any, Tensor]:
    torch.manual_seed(0)
    with device:
        config = LlamaConfig(**copy.deepcopy(sizes), use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()
        return model, torch.randint(config.vocab_size, (batch, length))


def time_training(
    bench: Bench, sizes: dict[str, Any], dtype: torch.dtype, batch: int, length: int
) -> tuple[Row, Samples]:
    """The sides take turns on one set of parameters, so each peak holds the same model and optimizer."""
    model, tokens = random_llama(bench.device, sizes, dtype, batch, length)
    sides, absent = _checked_sides(bench, model, tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(side: _Side) -> float:
        with side.scope():
            bench.module.synchronize()
            start = time.perf_counter()
            side.model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            bench.module.synchronize()
            return time.perf_counter() - start

    steps = {name: functools.partial(step, side) for name, side in sides.items()}
    samples = dataclasses.replace(bench, clock=_SelfTimed()).sample(steps)
    row = Row(
        "training",
        "Llama-3.2-1B" if sizes is LLAMA_3_2_1B else "tiny Llama",
        f"{batch} x {length} tokens",
        str(dtype).removeprefix("torch."),
        "wall",
        medians(samples),
        spreads(samples),
        absent,
        bench.peak_bytes(steps, beyond_inputs=False),
        tokens=batch * length,
    )
    return row, samples


def _checked_sides(bench: Bench, model: Any, tokens: Tensor) -> tuple[dict[str, _Side], dict[str, str]]:
    def gradients(side: _Side) -> dict[str, Tensor]:
        model.zero_grad()
        with side.scope():
            side.model(input_ids=tokens, labels=tokens).loss.backward()
        found = {name: parameter.grad for name, parameter in model.named_parameters()}
        model.zero_grad()
        return found

    def checked(side: _Side) -> _Side:
        for name, gradient in gradients(side).items():
            error = float((gradient.float() - wanted[name]).norm() / wanted[name].float().norm())
            if not error <= _GRADIENT_LIMIT:
                raise WrongResult(f"the gradient of {name} is off by {error:.2g}")
        return side

    sides, absent = {STOCK: _Side(model)}, {}
    wanted = gradients(sides[STOCK])
    flag_gems.reset_stats()
    sides[OURS] = checked(_Side(model, lambda: flag_gems.use_gems(policy="triton", strict=True)))
    if idle := [op for op in ("mm", "attention", "rms_norm", "rope") if not flag_gems.stats()[op].triton]:
        raise WrongResult(f"the step did not reach our {', '.join(idle)}")
    sides["flag_gems auto"] = checked(_Side(model, lambda: flag_gems.use_gems(policy="auto")))
    rivals = {"Liger": liger, **({"torch.compile": _compiled} if bench.compiled_rivals else {})}
    for name, make in rivals.items():
        try:
            sides[name] = checked(make(model))
        except Exception as error:  # Other people's code, and compilers, raise anything.
            absent[name] = why_absent(error)
    model.zero_grad()
    return sides, absent


def _compiled(model: Any) -> _Side:
    torch.compiler.reset()
    return _Side(torch.compile(model, dynamic=False))


def liger(model: Any) -> _Side:
    """Liger cannot undo its patches, so it gets a twin of the model, and its RoPE only during its turn."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    before = dict(vars(modeling_llama))
    try:
        apply_liger_kernel_to_llama(model=twin)
        rope = modeling_llama.apply_rotary_pos_emb
    finally:
        vars(modeling_llama).update(before)
    return _Side(twin, lambda: mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope))
