"""The user's table, held for one tuner at a time and saved after every shape class."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import filelock

from flag_gems.runtime import tuning
from flag_gems.runtime.tuning_table import Entry, TableError, write_table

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

    def has(self, op: str, shape_class: str) -> bool:
        return shape_class in self.table.ops.get(op, {})

    def save(self, op: str, shape_class: str, entry: Entry) -> None:
        self.table.ops.setdefault(op, {})[shape_class] = entry
        if self.writable:
            with self._unless_read_only():
                write_table(self.table, self.path)

    def _load(self) -> None:
        try:
            self.table = tuning.current_table(self.path, self._chip) or self.table
        except TableError as error:
            aside = self.path.with_suffix(".old")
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
