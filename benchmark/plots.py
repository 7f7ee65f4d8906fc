"""One picture for each op: our speed over every other implementation's, case by case."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmark.run_file import Row


def plot_speedups(title: str, rows: Sequence[Row], path: Path) -> None:
    # A fixed salt and no date make the same rows give the same file.
    with matplotlib.rc_context(
        {"svg.hashsalt": "flag_gems", "svg.fonttype": "none", "text.parse_math": False}
    ):
        figure = Figure(figsize=(9, 1.6 + 0.22 * len(rows)), layout="constrained")
        axes = figure.subplots()
        others = dict.fromkeys(name for row in rows for name in row.speedups)
        for number, name in enumerate(others):
            points = [(row.speedups[name], place) for place, row in enumerate(rows) if name in row.speedups]
            ratios, places = zip(*points, strict=True)
            axes.plot(ratios, places, "osD^vP"[number % 6], label=f"vs {name}", markersize=5)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [f"{row.case}, {row.dtype}" for row in rows], fontsize=8)
        axes.set(title=title, xlabel="their time over ours (above 1, flag_gems is faster)")
        axes.set(xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
        axes.grid(color="0.9")
        figure.legend(loc="outside right upper", fontsize=8)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})
