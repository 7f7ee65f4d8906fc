"""Turns calls into the shape classes to tune."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from flag_gems.backends import Target
from flag_gems.runtime.context import Conditions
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


def plan_of(workload: Workload, target: Target, variant: Variant | None = None) -> Plan:
    """With this variant, or else the heuristic's. No table is read."""
    conditions = Conditions(replace(target, device_name=None), tf32=workload.tf32, forced=variant or {})
    return make_plan(workload.op, workload.case.args, workload.case.kwargs, conditions)


def make_tasks(
    workloads: Iterable[Workload], target: Target
) -> tuple[list[Task], list[tuple[Workload, str]]]:
    """Ops take turns, so that a short budget reaches all of them. Also the calls that planners decline."""
    by_op: dict[str, dict[str, Task]] = {}
    declined = []
    for workload in workloads:
        try:
            choice = plan_of(workload, target).choice
        except Decline as decline:
            declined.append((workload, str(decline)))
            continue
        if choice is not None:
            variants = [asdict(variant) for variant in dict.fromkeys([choice.variant, *choice.candidates()])]
            task = Task(workload, choice.shape_class, variants)
            by_op.setdefault(workload.op.name, {}).setdefault(choice.shape_class, task)
    turns = itertools.zip_longest(*(tasks.values() for tasks in by_op.values()))
    return [task for turn in turns for task in turn if task], declined
