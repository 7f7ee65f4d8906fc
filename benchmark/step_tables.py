"""Whole steps as tables, from runs that may each cover only some jobs and some sides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmark.run_file import OURS, STOCK, Row, Run
from benchmark.tables import Cells, ratio

EARLIER = "†"
"""Marks a ratio from an earlier run, where the job's newest one lacks that peer."""


@dataclass(frozen=True)
class Comparison:
    """One of our sides on one job. Each ratio comes from the newest run that timed both sides."""

    label: str
    row: Row
    side: str
    speedups: dict[str, float]


def histories(runs: Sequence[Run]) -> list[list[tuple[Run, Row]]]:
    """For each job its newest row, then each earlier one that has a side which all later ones lack."""
    jobs: dict[tuple[str, ...], list[tuple[Run, Row]]] = {}
    for run in sorted(runs, key=lambda run: run.date):
        for row in run.rows:
            if row.suite == "training":
                jobs.setdefault(row.key, []).insert(0, (run, row))
    return [list(_adding_a_side(history)) for history in jobs.values()]


def _adding_a_side(history: Sequence[tuple[Run, Row]]) -> Iterator[tuple[Run, Row]]:
    seen: set[str] = set()
    for run, row in history:
        if not seen.issuperset(row.seconds):
            seen.update(row.seconds)
            yield run, row


def comparisons(runs: Sequence[Run]) -> list[Comparison]:
    found = []
    for history in histories(runs):
        for side in dict.fromkeys(name for _, row in history for name in row.seconds if _is_ours(name)):
            rows = [row for _, row in history if side in row.seconds]
            speedups = {
                name: seconds / row.seconds[side]
                for row in reversed(rows)
                for name, seconds in row.seconds.items()
                if not _is_ours(name)
            }
            found.append(Comparison(_label(rows[0]) + side.removeprefix(OURS), rows[0], side, speedups))
    return found


def speedup_table(runs: Sequence[Run]) -> Cells:
    lines = comparisons(runs)
    peers = list(dict.fromkeys(name for line in lines for name in line.speedups))
    cells = [["Job", "Batch", *(f"vs {name}" for name in peers), "Peak memory vs PyTorch"]]
    for line in lines:
        row = line.row
        ratios = (
            ratio(line.speedups[name]) + EARLIER * (name not in row.seconds) if name in line.speedups else ""
            for name in peers
        )
        ours, stock = (row.peak_bytes.get(name) for name in (line.side, STOCK))
        cells.append([line.label, row.case, *ratios, f"{ours / stock:.0%}" if ours and stock else ""])
    return cells


def time_table(runs: Sequence[Run]) -> Cells:
    return _by_side(runs, lambda row, side: f"{row.seconds[side] * 1e3:,.0f} ms")


def memory_table(runs: Sequence[Run]) -> Cells:
    return _by_side(
        runs, lambda row, x: f"{row.peak_bytes[x] / 2**30:.1f} GiB" if x in row.peak_bytes else ""
    )


def _by_side(runs: Sequence[Run], cell: Callable[[Row, str], str]) -> Cells:
    lines = [pair for history in histories(runs) for pair in history]
    sides = sorted(dict.fromkeys(name for _, row in lines for name in row.seconds), key=_is_ours)
    return [
        ["Job", "Commit", *sides],
        *(
            [_label(row), run.commit, *(cell(row, side) if side in row.seconds else "" for side in sides)]
            for run, row in lines
        ),
    ]


def _label(row: Row) -> str:
    return row.op if row.dtype == "bfloat16" else f"{row.op}, {row.dtype}"


def _is_ours(side: str) -> bool:
    return side.startswith(OURS)
