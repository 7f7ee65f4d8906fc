"""Rows as tables of text, headings first."""

import re
import statistics
from collections.abc import Iterable, Sequence

from benchmark.run_file import OURS, STOCK, Row

Cells = list[list[str]]

NOT_MEASURED = "not measured"


def _others(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys([STOCK, *(name for row in rows for name in row.speedups)]))


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def _gibibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**30:.1f} GiB"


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
                *(_ratio(row.speedups.get(name)) for name in others),
            ]
            for row in rows
        ),
    ]


def summary_table(ops: Iterable[str], rows: Sequence[Row]) -> Cells:
    """Geometric means, with a line for each of `ops` whether or not it was measured."""
    others = _others(rows)
    cells = [
        ["Op", "Dtype", "Cases", "Tuned", "Of ceiling", "Worst vs PyTorch", *(f"vs {n}" for n in others)]
    ]
    for op in dict.fromkeys([*ops, *(row.op for row in rows)]):
        dtypes = sorted({row.dtype for row in rows if row.op == op})
        if not dtypes:
            cells.append([op, "", "0", "", *[NOT_MEASURED] * 3, *[""] * (len(others) - 1)])
        for dtype in dtypes:
            group = [row for row in rows if (row.op, row.dtype) == (op, dtype)]
            shares = [row.of_ceiling for row in group if row.of_ceiling]
            cells.append(
                [
                    op,
                    dtype,
                    str(len(group)),
                    str(sum(row.tuned for row in group)),
                    f"{statistics.geometric_mean(shares):.0%}" if shares else "",
                    _ratio(min(row.speedups[STOCK] for row in group)),
                    *(_mean_speedup(group, name) for name in others),
                ]
            )
    return cells


def _mean_speedup(rows: Sequence[Row], name: str) -> str:
    found = [row.speedups[name] for row in rows if name in row.speedups]
    if not found:
        return ""
    part = f" ({len(found)} of {len(rows)})" if len(found) < len(rows) else ""
    return _ratio(statistics.geometric_mean(found)) + part


def training_table(rows: Sequence[Row]) -> Cells:
    cells = [["Model", "Batch", "Dtype", "With", "Tokens/s", "vs PyTorch", "vs Liger", "Peak memory"]]
    for row in rows:
        for name, seconds in row.seconds.items():
            rivals = (row.seconds.get(rival) for rival in (STOCK, "Liger"))
            figures = [f"{row.tokens / seconds:,.0f}", *(_ratio(x and x / seconds) for x in rivals)]
            cells.append([row.op, row.case, row.dtype, name, *figures, _gibibytes(row.peak_bytes.get(name))])
    return cells


def growth_table(rows: Sequence[Row]) -> Cells:
    """How many times the cost grows from the shorter of an op's two rows to the longer."""
    cells = [["Op", "Dtype", "From", "To", "Our time", "PyTorch's time", "Our memory", "PyTorch's memory"]]
    for op, dtype in dict.fromkeys((row.op, row.dtype) for row in rows):
        pair = sorted(
            (row for row in rows if (row.op, row.dtype) == (op, dtype)), key=lambda r: r.least_bytes
        )
        short, long = pair[0], pair[-1]
        if short is not long:
            times = [long.seconds[name] / short.seconds[name] for name in (OURS, STOCK)]
            memory = [
                long.peak_bytes[name] / short.peak_bytes[name] if short.peak_bytes.get(name) else None
                for name in (OURS, STOCK)
            ]
            cells.append([op, dtype, short.case, long.case, *map(_ratio, [*times, *memory])])
    return cells


def as_text(text: str) -> str:
    """Labels come from users' shapes files, and must not become Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>|&$~!#]|(?<![^\W_])_(?=\S))", r"\\\1", " ".join(text.split()))


def as_markdown(cells: Cells) -> str:
    headings, *lines = ([as_text(cell) for cell in line] for line in cells)
    return "".join(f"| {' | '.join(line)} |\n" for line in (headings, ["---"] * len(headings), *lines))
