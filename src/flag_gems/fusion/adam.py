"""The step of torch.optim's default Adam and AdamW in one pass. Their state stays as PyTorch keeps it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion import bypass, swaps
from flag_gems.ops.optim.ops import adam_step, fused_adam_, fused_adamw_
from flag_gems.runtime import calls, policy
from flag_gems.runtime.tracing import are_ordinary, hidden_from_dynamo, is_traced, obstacle

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_MUST_BE_OFF = ("amsgrad", "has_complex", "differentiable")
_KNOWN = {
    *_NUMBERS,
    *_MUST_BE_OFF,
    "capturable",
    "maximize",
    "decoupled_weight_decay",
    "grad_scale",
    "found_inf",
}
_MOST_REMEMBERED = 4096
_CHANGING = "the parameters that have gradients keep changing"

Group = list[list[Tensor]]
"""The parameters that have taken equally many steps, their gradients and their two moments."""

_seen_groupings: set[int] = set()
_seen_parameters: set[int] = set()
"""Hashes and ids. A stale one only chooses the slower way for a step."""


def install() -> None:
    if swap := swaps.swap_of(sys.modules["torch.optim.adam"], "_multi_tensor_adam", lambda: _run):
        swap.install()


def _why_not_these_options(options: dict[str, Any]) -> str | None:
    if options.keys() != _KNOWN or options["grad_scale"] is not None or options["found_inf"] is not None:
        return "the optimizer has options that we do not know"
    if name := next((name for name in _MUST_BE_OFF if options[name]), None):
        return f"the optimizer has {name}"
    numbers = _NUMBERS[1:] if options["capturable"] else _NUMBERS  # A graph's scheduler needs a tensor.
    return None if all(isinstance(options[name], int | float) for name in numbers) else "a rate is a tensor"


def _grouped(tensors: Group, steps: list[Tensor]) -> dict[float, Group] | str:
    """By count of steps, since a parameter that has missed a gradient is behind the others; or why not."""
    places: dict[float, list[int]] = {}
    for place, step in enumerate(steps):
        if not step.is_cpu or step.ndim:
            return "its steps are counted on the device"
        places.setdefault(step.item(), []).append(place)
        if len(places) > policy.MOST_ADAM_STEP_COUNTS and calls.settings.auto:
            return _CHANGING
    if calls.settings.auto and not _repays_planning(tensors[0], places):
        return _CHANGING
    if reason := _why_not_these_steps(steps):
        return reason
    if len(places) == 1:
        return dict.fromkeys(places, tensors)
    return {count: [[each[x] for x in own] for each in tensors] for count, own in places.items()}


def _repays_planning(params: list[Tensor], places: dict[float, list[int]]) -> bool:
    """Planning costs some twenty of PyTorch's steps. So after the first, a grouping must come twice."""
    ids = tuple(map(id, params))
    if (grouping := hash((ids, *map(tuple, places.values())))) in _seen_groupings:
        return True
    if len(_seen_groupings) >= _MOST_REMEMBERED:
        _seen_groupings.clear()
        _seen_parameters.clear()
    is_first = _seen_parameters.isdisjoint(ids) or places.keys() == {0}
    _seen_groupings.add(grouping)
    _seen_parameters.update(ids)
    return is_first


def _why_not_these_tensors(groups: dict[float, Group], tensors: list[Tensor]) -> str | None:
    # The engine itself refuses a tensor that is not dense, and overlaps within a group.
    if reason := obstacle(tensors[:1] if are_ordinary(tensors) else tensors):
        return reason
    if is_traced(tensors[0]):
        return "it is being traced"
    return (
        "parameters with different counts of steps share memory"
        if _share_memory([*groups.values()])
        else None
    )


def _share_memory(groups: list[Group]) -> bool:
    """Gradients are only read, so they may share a buffer, as DDP's do."""
    if len(groups) <= 1:
        return False
    written = [
        {x.untyped_storage() for x in (*params, *means, *squares)} for params, _, means, squares in groups
    ]
    read = {x.untyped_storage() for _, grads, _, _ in groups for x in grads}
    return len(read.union(*written)) < len(read) + sum(map(len, written))


@hidden_from_dynamo
def _run(original: Callable[..., None], /, *lists: list[Tensor], **options: Any) -> None:
    if len(lists) != 6 or not lists[0]:
        return original(*lists, **options)
    if options.get("capturable"):
        return _run_capturable(original, lists, options)
    params, grads, means, squares, _, steps = lists
    groups = _why_not_these_options(options) or _grouped([params, grads, means, squares], steps)
    if not isinstance(groups, str):
        groups = bypass.why_not((original,)) or _why_not_these_tensors(groups, [*params, *grads]) or groups
    if isinstance(groups, str):
        calls.fall_back(adam_step, groups, by_policy=True)
    if isinstance(groups, str) or not (programs := _prepared(groups, options)):
        return original(*lists, **options)
    torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)
    for program, slots in programs:
        program(slots)
    torch.autograd.graph.increment_version([*params, *means, *squares])


def _run_capturable(
    original: Callable[..., None], lists: Sequence[list[Tensor]], options: dict[str, Any]
) -> None:
    """The steps are counted on the device, so that the script's own graph can replay this."""
    params, grads, means, squares, _, steps = lists
    op = fused_adamw_ if options.get("decoupled_weight_decay") else fused_adam_
    reason = _why_not_these_options(options) or bypass.why_not((original,))
    if reason := reason or _why_not_these_tensors({}, [*params, *grads]) or _why_not_these_steps(steps):
        calls.fall_back(op, reason, by_policy=True)
    settings = {name: options.get(name) for name in (*_NUMBERS, "amsgrad", "maximize")}
    if reason or not (prepared := calls.prepare(op, (params, grads, means, squares, [], steps), settings)):
        return original(*lists, **options)
    torch._foreach_add_(steps, 1)
    prepared[0](prepared[1])
    torch.autograd.graph.increment_version([*params, *means, *squares])


def _why_not_these_steps(steps: list[Tensor]) -> str | None:
    return "parameters share a count of steps" if len(set(map(Tensor.data_ptr, steps))) < len(steps) else None


def _prepared(groups: dict[float, Group], options: dict[str, Any]) -> list[Any]:
    """For every group, or for none."""
    programs: list[Any] = []
    for count, tensors in groups.items():
        found = calls.prepare(adam_step, (*tensors, *_factors(count + 1, **options), options["maximize"]))
        if found is None:
            adam_step.counter.triton -= len(programs)
            return []
        programs.append(found)
    return programs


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
