"""The step of torch.optim's default Adam and AdamW in one pass. Their state stays as PyTorch keeps it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion import swaps
from flag_gems.ops.optim.ops import adam_step
from flag_gems.runtime import calls
from flag_gems.runtime.tracing import are_ordinary, hidden_from_dynamo, is_traced, obstacle

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_MUST_BE_OFF = ("amsgrad", "has_complex", "capturable", "differentiable")
_KNOWN = {*_NUMBERS, *_MUST_BE_OFF, "maximize", "decoupled_weight_decay", "grad_scale", "found_inf"}


def install() -> None:
    if swap := swaps.swap_of(sys.modules["torch.optim.adam"], "_multi_tensor_adam", lambda: _run):
        swap.install()


def _why_not(tensors: list[Tensor], steps: list[Tensor], options: dict[str, Any]) -> str | None:
    if options.keys() != _KNOWN or options["grad_scale"] is not None or options["found_inf"] is not None:
        return "the optimizer has options that we do not know"
    if name := next((name for name in _MUST_BE_OFF if options[name]), None):
        return f"the optimizer has {name}"
    if not all(isinstance(options[name], int | float) for name in _NUMBERS):
        return "a rate is a tensor"
    if not all(step.is_cpu and not step.ndim for step in steps):
        return "its steps are counted on the device"
    # The engine itself refuses a tensor that is not dense.
    return obstacle(tensors[:1] if are_ordinary(tensors) else tensors) or (
        "it is being traced" if is_traced(tensors[0]) else None
    )


@hidden_from_dynamo
def _run(original: Callable[..., None], /, *lists: list[Tensor], **options: Any) -> None:
    if len(lists) != 6 or not lists[0]:
        return original(*lists, **options)
    params, grads, means, squares, _, steps = lists
    if reason := _why_not([*params, *grads], steps, options):
        calls.fall_back(adam_step, reason, by_policy=True)
        return original(*lists, **options)
    counts, programs = list(map(Tensor.item, steps)), []
    for count in (distinct := set(counts)):  # A parameter that has missed a gradient is behind the others.
        own = [params, grads, means, squares]
        if len(distinct) > 1:
            own = [[x for x, its in zip(tensors, counts, strict=True) if its == count] for tensors in own]
        programs.append(
            calls.prepare(adam_step, (*own, *_factors(count + 1, **options), options["maximize"]))
        )
    if None in programs:
        return original(*lists, **options)
    torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)
    for program, slots in filter(None, programs):
        program(slots)
    torch.autograd.graph.increment_version([*params, *means, *squares])


_run.is_bypassed = torch.compiler.is_compiling  # type: ignore[attr-defined]


def _factors(
    step: float,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    decoupled_weight_decay: bool,
    **_: Any,
) -> list[float]:
    """In `adam_step`'s order, and worked out in fp64 as PyTorch does."""
    shrink, l2 = (1 - lr * weight_decay, 0) if decoupled_weight_decay else (1, weight_decay)
    unbias, step_size = (1 - beta2**step) ** 0.5, -lr / (1 - beta1**step)
    return list(map(float, (shrink, l2, 1 - beta1, beta2, 1 - beta2, unbias, eps, step_size)))
