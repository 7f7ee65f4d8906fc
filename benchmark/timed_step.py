"""One training step of a job on a device: forward, backward and AdamW."""

import contextlib
import copy
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import flag_gems
from benchmark.bench import Bench, Samples, spreads, why_absent
from benchmark.jobs import JOBS, Job, optimizer_of
from benchmark.run_file import OURS, STOCK, Row
from flag_gems.runtime.baseline import Call
from flag_gems.toolkit.measure.check import WrongResult
from flag_gems.toolkit.measure.clocks import medians

TIMED = JOBS | {"full": dataclasses.replace(JOBS["full"], length=4096)}

# For each parameter's gradient. Rounding through all the layers stays below; a wrong kernel gives about 1.
_GRADIENT_LIMIT = 0.2
_ROUTED_GRADIENT_LIMIT = 0.5
"""Rounding also sends some tokens to other experts."""


@dataclasses.dataclass(frozen=True)
class _Side:
    model: Any
    scope: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext


class _SelfTimed:
    def seconds(self, calls: Sequence[Call]) -> list[float]:
        return [call() for call in calls]


def time_training(bench: Bench, job: Job, dtype: torch.dtype) -> tuple[Row, Samples]:
    """The sides take turns on one set of parameters, so each peak holds the same model and optimizer."""
    model = job.model(bench.device, dtype)
    loss = functools.partial(job.loss, inputs=job.inputs(bench.device), dtype=dtype)
    sides, absent = _checked_sides(bench, job, model, loss)
    optimizer = optimizer_of(model)

    def step(side: _Side) -> float:
        with side.scope():
            bench.module.synchronize()
            start = time.perf_counter()
            loss(side.model).backward()
            optimizer.step()
            optimizer.zero_grad()
            bench.module.synchronize()
            return time.perf_counter() - start

    steps = {name: functools.partial(step, side) for name, side in sides.items()}
    samples = dataclasses.replace(bench, clock=_SelfTimed()).sample(steps)
    row = Row(
        "training",
        job.title,
        f"{job.batch} x {job.length} tokens",
        str(dtype).removeprefix("torch."),
        "wall",
        medians(samples),
        spreads(samples),
        absent,
        bench.peak_bytes(steps, beyond_inputs=False),
        tokens=job.batch * job.length,
    )
    return row, samples


def _checked_sides(
    bench: Bench, job: Job, model: Any, loss: Callable[[Any], Tensor]
) -> tuple[dict[str, _Side], dict[str, str]]:
    def gradients(side: _Side) -> dict[str, Tensor]:
        model.zero_grad()
        with side.scope():
            loss(side.model).backward()
        found = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
        model.zero_grad()
        return found

    def checked(side: _Side) -> _Side:
        for name, gradient in gradients(side).items():
            error = float((gradient.float() - wanted[name]).norm() / wanted[name].float().norm())
            if not error <= (_ROUTED_GRADIENT_LIMIT if job.has_experts else _GRADIENT_LIMIT):
                raise WrongResult(f"the gradient of {name} is off by {error:.2g}")
        return side

    sides, absent = {STOCK: _Side(model)}, {}
    wanted = gradients(sides[STOCK])
    flag_gems.reset_stats()
    sides[OURS] = checked(_Side(model, lambda: flag_gems.use_gems(policy="triton", strict=True)))
    wanted_ops = ["mm", "programmable_attention" if job.documents > 1 else "attention", "rms_norm", "rope"]
    wanted_ops += ["fused_experts"] * job.has_experts
    if idle := [op for op in wanted_ops if not flag_gems.stats()[op].triton]:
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
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    base = twin.get_base_model() if hasattr(twin, "peft_config") else twin
    modeling = sys.modules[type(base).__module__]
    before = dict(vars(modeling))
    try:
        MODEL_TYPE_TO_APPLY_LIGER_FN[base.config.model_type](model=base)
        rope = modeling.apply_rotary_pos_emb
    finally:
        vars(modeling).update(before)
    return _Side(twin, lambda: mock.patch.object(modeling, "apply_rotary_pos_emb", rope))
