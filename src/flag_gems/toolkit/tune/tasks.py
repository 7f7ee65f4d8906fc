"""Turns calls into the shape classes to tune."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from flag_gems.backends import Target
from flag_gems.ops.baselines import BASELINES
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls, policy
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.engine import CAPACITY, Cached, current_engine
from flag_gems.runtime.plan import Decline, Plan
from flag_gems.runtime.planning import backward_of, make_plan
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.stats import stats
from flag_gems.runtime.tuning import ClassKey

Variant = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """A shape class, and the first call that fell into it."""

    workload: Workload
    shape_class: str
    variants: list[Variant]
    """The heuristic's is first."""

    @property
    def key(self) -> ClassKey:
        return self.workload.op.name, self.shape_class


def forcing(shape_class: str, variant: Variant) -> dict[str, Any]:
    """A plan may choose several tiles, as an expert's two matmuls do. Its entry will set only one of them."""
    return {**variant, "shape_class": shape_class}


def plan_of(workload: Workload, target: Target, variant: Variant | None = None) -> Plan:
    """With this variant, or else the heuristic's. No table is read."""
    forced = forcing(plan_of(workload, target).shape_class, variant) if variant else {}
    conditions = Conditions(replace(target, device_name=None), tf32=workload.tf32, forced=forced)
    return make_plan(workload.op, workload.case.args, workload.case.kwargs, conditions)


def task_of(workload: Workload, plan: Plan) -> Task:
    """`plan` is the heuristic's. An op with no variants has one to measure all the same."""
    choice = plan.choice
    variants = [asdict(x) for x in dict.fromkeys([choice.variant, *choice.candidates()])] if choice else [{}]
    return Task(workload, plan.shape_class, variants)


def make_tasks(
    workloads: Iterable[Workload], target: Target
) -> tuple[list[Task], list[tuple[Workload, str]]]:
    """Also the calls that planners decline.

    Ops take turns, so that a short budget reaches many. Light ops wait until the heavy ones are done.
    """
    by_op: dict[str, dict[str, Task]] = {}
    declined = []
    for workload in workloads:
        try:
            plan = plan_of(workload, target)
        except Decline as decline:
            declined.append((workload, str(decline)))
            continue
        by_op.setdefault(workload.op.name, {}).setdefault(plan.shape_class, task_of(workload, plan))
    turns = itertools.zip_longest(*(tasks.values() for tasks in by_op.values()))
    tasks = [task for turn in turns for task in turn if task]
    return sorted(tasks, key=lambda task: not task.workload.op.heavy), declined


# The shape classes of the running script, gathered from the plan caches and weighed by their work.

_FEWEST_VARYING_LENGTHS = 3
"""Two may be a short last batch, or an evaluation."""


@dataclass
class _Class:
    task: Task
    seconds: float
    """An estimate, for one call."""
    calls: float = 0
    shapes: int = 0
    passes: list["_Class"] = field(default_factory=list)
    """Itself, and the backward pass with which it shares a verdict."""


class ScriptClasses:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._classes: dict[ClassKey, _Class] = {}
        self._by_key: dict[Any, list[_Class]] = {}

    def gather(self) -> None:
        """Takes over the counts of the calls made since the last time."""
        for key, cached, count in _new_calls():
            if key not in self._by_key:
                if len(self._by_key) >= 2 * CAPACITY:
                    del self._by_key[next(iter(self._by_key))]
                self._by_key[key] = self._classify(cached)
            for found in self._by_key[key]:
                found.calls += count

    def heaviest_first(self) -> list[Task]:
        def work(found: _Class) -> float:
            return sum(each.seconds * each.calls for each in found.passes)

        ranked = sorted(self._classes.values(), key=work, reverse=True)
        return list({each.task.key: each.task for found in ranked for each in found.passes}.values())

    def new_lengths(self) -> dict[ClassKey, float]:
        """The share of calls that bring a new length, down to a power of two so that it seldom changes."""
        return {
            key: 2.0 ** math.floor(math.log2((found.shapes - 1) / max(found.calls, found.shapes)))
            for key, found in self._classes.items()
            if found.shapes >= _FEWEST_VARYING_LENGTHS and BASELINES[key[0]].at_new_length
        }

    def _classify(self, cached: Cached) -> list[_Class]:
        assert cached.workload is not None
        if cached.workload.op.name not in BASELINES:
            return []
        # Whichever overload the script called, the op is measured in its plain form.
        workload = replace(cached.workload, op=OPS[cached.workload.op.name])
        try:
            plan = plan_of(workload, self._target)
            if policy.is_too_small(plan, self._target):
                return []
            passes = [self._class_of(workload, plan)]
            # A forward pass that went to PyTorch has taken its backward pass there, out of our sight.
            if cached.differentiated and (backward := backward_of(workload.op, workload.case, plan)):
                workload = Workload(*backward, workload.tf32)
                passes.append(self._class_of(workload, plan_of(workload, self._target)))
                passes[0].passes = passes
        except (Decline, TypeError):  # The plain form does not take every overload's arguments.
            return []
        return passes

    def _class_of(self, workload: Workload, plan: Plan) -> _Class:
        key = workload.op.name, plan.shape_class
        if key not in self._classes:
            task = task_of(replace(workload, case=replace(workload.case, label=_label(workload))), plan)
            seconds = policy.device_seconds(plan.flops, plan.least_bytes, self._target)
            found = self._classes[key] = _Class(task, seconds)
            found.passes = [found]
        self._classes[key].shapes += 1
        return self._classes[key]


def _label(workload: Workload) -> str:
    shapes = [x.shape for x in workload.case.args if hasattr(x, "shape")]
    return " ".join("x".join(map(str, shape)) for shape in shapes[:2])


def _new_calls() -> Iterator[tuple[Any, Cached, float]]:
    for engine in filter(None, (current_engine(), calls.replaying)):
        noted = [(key, each) for key, each in list(engine.cache.items()) if each.calls and each.workload]
        # The C++ layer repeats a call with no look-up, and counts it only for the op as a whole.
        totals = stats() if noted and engine is calls.replaying else {}
        for key, cached in noted:
            count: float = cached.calls
            if cached.workload and (total := totals.get(cached.workload.op.name)):
                op = cached.workload.op.name
                shapes = sum(
                    x.workload is not None and x.workload.op.name == op for x in engine.cache.values()
                )
                count = max(count, (total.triton + total.native) / shapes)
            cached.calls = 0
            yield key, cached, count
