"""Turns calls into the shape classes to tune."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from flag_gems.backends import Target
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.evidence import ClassKey
from flag_gems.runtime.plan import Decline, Plan
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.shapes_file import Workload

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


def plan_of(workload: Workload, target: Target, variant: Variant | None = None) -> Plan:
    """With this variant, or else the heuristic's. No table is read."""
    conditions = Conditions(replace(target, device_name=None), tf32=workload.tf32, forced=variant or {})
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
