"""Rows as tables of text, headings first."""

import re
import statistics
from collections.abc import Sequence

from benchmark.run_file import OURS, STOCK, Row

Cells = list[list[str]]


def _others(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.speedups))


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def case_table(rows: Sequence[Row]) -> Cells:
    others = _others(rows)
    return [
        ["Op", "Case", "Dtype", "Microseconds", "Rate", "Of ceiling", *(f"vs {name}" for name in others)],
        *(
            [
                row.op,
                row.case,
                row.dtype,
                f"{row.seconds[OURS] * 1e6:,.1f}",
                row.rate,
                "" if row.of_ceiling is None else f"{row.of_ceiling:.0%}",
                *(ratio(row.speedups.get(name)) for name in others),
            ]
            for row in rows
        ),
    ]


def summary_table(rows: Sequence[Row]) -> Cells:
    """Geometric means over each op's cases."""
    cells = [["Op", "Dtype", "Cases", "Of ceiling", "vs PyTorch", "Worst case", "Fastest rival", "vs rival"]]
    for op, dtype in dict.fromkeys((row.op, row.dtype) for row in rows):
        group = [row for row in rows if (row.op, row.dtype) == (op, dtype)]
        shares = [row.of_ceiling for row in group if row.of_ceiling]
        ratios = {name: [x.speedups[name] for x in group if name in x.speedups] for name in _others(group)}
        stock = ratios.pop(STOCK, [])
        rival = min(ratios, key=lambda name: statistics.geometric_mean(ratios[name]), default="")
        cells.append(
            [
                op,
                dtype,
                str(len(group)),
                f"{statistics.geometric_mean(shares):.0%}" if shares else "",
                _mean(stock, len(group)),
                ratio(min(stock, default=None)),
                rival,
                _mean(ratios.get(rival, []), len(group)),
            ]
        )
    return cells


def _mean(ratios: Sequence[float], cases: int) -> str:
    if not ratios:
        return ""
    part = f" ({len(ratios)} of {cases})" if len(ratios) < cases else ""
    return ratio(statistics.geometric_mean(ratios)) + part


def growth_table(rows: Sequence[Row]) -> Cells:
    """How many times the cost grows from the shorter of an op's two rows to the longer."""
    cells = [["Op", "Dtype", "From", "To", "Our time", "PyTorch's time", "Our memory", "PyTorch's memory"]]
    for op, dtype in dict.fromkeys((row.op, row.dtype) for row in rows):
        pair = sorted(
            (row for row in rows if (row.op, row.dtype) == (op, dtype)), key=lambda r: r.least_bytes
        )
        short, long = pair[0], pair[-1]
        if short is not long:
            times = [
                long.seconds[x] / short.seconds[x] if x in short.seconds else None for x in (OURS, STOCK)
            ]
            memory = [
                long.peak_bytes[name] / short.peak_bytes[name] if short.peak_bytes.get(name) else None
                for name in (OURS, STOCK)
            ]
            cells.append([op, dtype, short.case, long.case, *map(ratio, [*times, *memory])])
    return cells


def as_text(text: str) -> str:
    """Labels come from users' shapes files, and must not become Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>|&$~!#]|(?<![^\W_])_(?=\S))", r"\\\1", " ".join(text.split()))


def as_markdown(cells: Cells) -> str:
    headings, *lines = ([as_text(cell) for cell in line] for line in cells)
    return "".join(f"| {' | '.join(line)} |\n" for line in (headings, ["---"] * len(headings), *lines))
