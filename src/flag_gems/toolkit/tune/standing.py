"""What the tables already say of a shape class, and so how soon to measure it."""

import enum

from flag_gems.backends import Target
from flag_gems.runtime.evidence import Evidence, same_kernels, same_stack
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.tuning_table import Entry, Table
from flag_gems.toolkit.tune.store import Store
from flag_gems.toolkit.tune.tasks import Task, plan_of

FATAL_DEATHS = 2
"""A process may be killed for any reason, so one death proves nothing of the class that it was measuring."""


class Standing(enum.IntEnum):
    """In the order of measuring."""

    STALE = enum.auto()
    UNMEASURED = enum.auto()
    SHIPPED = enum.auto()
    SUSPECT = enum.auto()
    TUNED = enum.auto()
    FATAL = enum.auto()


def deaths(task: Task, store: Store, target: Target) -> int:
    """With today's kernels and libraries."""
    failure = store.failure(task.key)
    holds = (
        failure and same_stack(store.table, failure) and same_kernels(failure, plan_of(task.workload, target))
    )
    return failure.deaths if failure and holds else 0


def standing(task: Task, store: Store, evidence: Evidence, target: Target) -> Standing:
    if count := deaths(task, store, target):
        return Standing.FATAL if count >= FATAL_DEATHS else Standing.SUSPECT
    op, shape_class = task.key
    tables = (store.table, *evidence.tables(target))
    found = [(table, entry) for table in tables if (entry := table.ops.get(op, {}).get(shape_class))]
    for table, entry in found:
        if _holds(table, entry, task, target):
            return Standing.TUNED if table is store.table else Standing.SHIPPED
    return Standing.STALE if found else Standing.UNMEASURED


def _holds(table: Table, entry: Entry, task: Task, target: Target) -> bool:
    try:
        return same_stack(table, entry) and same_kernels(
            entry, plan_of(task.workload, target, {**entry.variant})
        )
    except Decline:
        return False
