"""The user's table, held for one tuner at a time and saved after every shape class."""

import contextlib
import enum
import itertools
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import filelock

from flag_gems.backends import Target
from flag_gems.runtime import tuning
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.tuning import ClassKey, Evidence, same_kernels, same_stack
from flag_gems.runtime.tuning_table import Entry, Failure, Table, TableError, write_table
from flag_gems.toolkit.tune.tasks import Task, plan_of

logger = logging.getLogger("flag_gems")


class Store:
    def __init__(self, path: Path, chip: str) -> None:
        self.path, self._chip = path, chip
        self.table = tuning.empty_table(chip)
        self.writable = True

    @contextlib.contextmanager
    def held(self, seconds: float) -> Iterator[None]:
        """Two tuners on one device would spoil each other's timings, so the second waits, then resumes.

        Raises TimeoutError if it has waited `seconds`.
        """
        with contextlib.ExitStack() as stack:
            with self._unless_read_only():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                timeout = -1 if seconds == math.inf else max(seconds, 0)
                stack.enter_context(filelock.FileLock(f"{self.path}.lock", timeout=timeout))
            self._load()
            yield

    def save(self, key: ClassKey, entry: Entry) -> None:
        self.table.ops.setdefault(key[0], {})[key[1]] = entry
        self.set_failure(key, None)

    def failure(self, key: ClassKey) -> Failure | None:
        return self.table.failures.get(key[0], {}).get(key[1])

    def set_failure(self, key: ClassKey, failure: Failure | None) -> None:
        failures = self.table.failures.setdefault(key[0], {})
        failures.pop(key[1], None)
        if failure:
            failures[key[1]] = failure
        if self.writable:
            with self._unless_read_only():
                write_table(self.table, self.path)

    def _load(self) -> None:
        if not self.writable and self.table.ops:
            return  # What was measured here is in no file.
        try:
            self.table = tuning.chips_table(self.path, self._chip) or self.table
        except TableError as error:
            names = (self.path.with_suffix(f".old{count or ''}") for count in itertools.count())
            aside = next(name for name in names if not name.exists())
            logger.warning("%s cannot be continued: %s. It moves to %s.", self.path, error, aside.name)
            with self._unless_read_only():
                self.path.replace(aside)

    @contextlib.contextmanager
    def _unless_read_only(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise
        except OSError as error:
            if self.writable:
                advice = "Set FLAGGEMS_CACHE_DIR to a folder that you can write"
                logger.warning("Results will not be saved in %s: %s. %s.", self.path, error.strerror, advice)
            self.writable = False


# What the tables already say of a shape class, and so how soon to measure it.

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
