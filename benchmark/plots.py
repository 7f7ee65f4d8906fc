"""Our speed over every other side's, with a line of marks for each job or case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_TICKS = (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 20, 50)


def save(figure: Figure, path: Path) -> None:
    """A fixed salt and no date make the same rows give the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "flag_gems", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


@dataclass(frozen=True)
class Plot:
    title: str
    lines: Sequence[tuple[str, Mapping[str, float]]]
    """A label, and each other side's time over ours."""

    def save(self, path: Path) -> None:
        with matplotlib.rc_context({"text.parse_math": False}):
            save(self._figure(), path)

    def _figure(self) -> Figure:
        figure = Figure(figsize=(9, 1.6 + 0.22 * len(self.lines)), layout="constrained")
        axes = figure.subplots()
        others = dict.fromkeys(name for _, speedups in self.lines for name in speedups)
        for number, name in enumerate(others):
            points = [(found[name], place) for place, (_, found) in enumerate(self.lines) if name in found]
            # Hollow, so that two sides with one speed both show.
            axes.plot(*zip(*points, strict=True), "osD^vP"[number % 6], label=f"vs {name}", fillstyle="none")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(self.lines)), [label for label, _ in self.lines], fontsize=8)
        axes.set(title=self.title, xlabel="their time over ours (above 1, flag_gems is faster)")
        axes.set_xscale("log", base=2)
        axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
        ratios = [1, *(x for _, speedups in self.lines for x in speedups.values())]
        axes.set(xlim=(min(ratios) / 1.1, max(ratios) * 1.1), ylim=(len(self.lines) - 0.5, -0.5))
        axes.grid(color="0.9")
        figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
        return figure
