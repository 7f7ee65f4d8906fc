"""One run's results, and the JSON that keeps them. docs/performance.md describes the format."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flag_gems.backends.files import ConfigError, read_json, read_versioned, write_whole

FORMAT = 1
RESULTS = Path(__file__).parent / "results"
OURS, STOCK = "flag_gems", "PyTorch"


class RunFileError(ValueError):
    """The message names the file and the cause."""


@dataclass(frozen=True)
class Row:
    suite: str
    """ops, growth or training."""
    op: str
    case: str
    dtype: str
    clock: str
    """device, host or wall."""
    seconds: dict[str, float]
    """The median of each implementation."""
    spread: dict[str, float]
    """The interquartile range of each, as a share of its median."""
    absent: dict[str, str] = field(default_factory=dict)
    """The rivals that were not timed, and why."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    flops: int = 0
    least_bytes: int = 0
    tokens: int = 0
    of_ceiling: float | None = None
    """The least time that the run's ceilings allow, over ours."""
    tuned: bool = False

    @property
    def key(self) -> tuple[str, ...]:
        return self.suite, self.op, self.case, self.dtype, self.clock

    @property
    def speedups(self) -> dict[str, float]:
        """Above 1 where we are the faster."""
        return {name: time / self.seconds[OURS] for name, time in self.seconds.items() if name != OURS}

    @property
    def rate(self) -> str:
        if self.tokens:
            return f"{self.tokens / self.seconds[OURS]:,.0f} tokens/s"
        if self.clock == "host":
            return ""
        # With fewer operations for each byte, memory is the limit on any recent chip.
        if self.flops > 100 * self.least_bytes:
            return f"{self.flops / self.seconds[OURS] / 1e12:,.0f} TFLOP/s"
        return f"{self.least_bytes / self.seconds[OURS] / 1e9:,.0f} GB/s"


@dataclass
class Run:
    chip: str
    backend: str
    commit: str
    date: str
    host: str
    versions: dict[str, str]
    ceilings: dict[str, float] = field(default_factory=dict)
    """Bytes a second under "copy", and operations a second under each dtype."""
    notes: list[str] = field(default_factory=list)
    """What limits this run's figures. The report prints them for as long as it uses the run."""
    rows: list[Row] = field(default_factory=list)


def write_run(run: Run, path: Path) -> None:
    """Replaces the file in one step, so a run that is killed leaves every row that it had finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, (json.dumps({"format": FORMAT, **asdict(run)}, indent=1) + "\n").encode())


def read_run(path: Path) -> Run:
    try:
        data = read_versioned(path, FORMAT, read_json).values
    except ConfigError as error:
        raise RunFileError(str(error)) from None
    del data["format"]
    try:
        return Run(
            **{**data, "rows": [_row(number, row) for number, row in enumerate(data.get("rows", ()), 1)]}
        )
    except (TypeError, ValueError, AttributeError) as error:
        raise RunFileError(f"{path}: {error}") from None


def _row(number: int, values: Any) -> Row:
    row = Row(**values)
    times = [row.seconds.get(OURS), *row.seconds.values()]
    if not all(isinstance(time, int | float) and 0 < time < math.inf for time in times):
        raise ValueError(f"row {number}: seconds must hold {OURS}, and only numbers above 0")
    return row
