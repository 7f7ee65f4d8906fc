"""Keeps, for each op, how often it disagreed with PyTorch, and its first such call."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from flag_gems.runtime.engine import current_engine, using_engine
from flag_gems.toolkit.crosscheck.engine import Checked, CheckingEngine


@dataclass
class Ledger:
    calls: int = 0
    disagreements: dict[str, dict[str, Any]] = field(default_factory=dict)

    def checking(self) -> AbstractContextManager[Any]:
        return using_engine(CheckingEngine(current_engine(), self._note))

    def _note(self, checked: Checked) -> None:
        self.calls += 1
        if checked.fault:
            self.disagreements.setdefault(checked.op.name, {"calls": 0, "first": str(checked)})["calls"] += 1

    def __str__(self) -> str:
        verdict = "These ops disagreed:" if self.disagreements else "All agreed."
        lines = [
            f"  {op}, in {x['calls']} calls. The first: {x['first']}" for op, x in self.disagreements.items()
        ]
        return "\n".join([f"Compared {self.calls} calls with PyTorch. {verdict}", *lines])
