"""Compares our times in two runs, case by case. Exits 1 if a case became slower by more than its noise."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from benchmark.run_file import OURS, STOCK, Row, RunFileError, read_run
from flag_gems.cli.output import console

_LEAST_CHANGE = 0.03


def verdict(old: Row, new: Row) -> str:
    noise = max(_LEAST_CHANGE, old.spread.get(OURS, 0) + new.spread.get(OURS, 0))
    ratio = new.seconds[OURS] / old.seconds[OURS]
    return "slower" if ratio > 1 + noise else "faster" if 1 / ratio > 1 + noise else ""


def _speedup(old: Row, new: Row, side: str) -> str:
    return (
        f"{old.seconds[side] / new.seconds[side]:.2f}x" if side in old.seconds and side in new.seconds else ""
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.compare", description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    arguments = parser.parse_args(argv)
    try:
        old, new = read_run(arguments.old), read_run(arguments.new)
    except RunFileError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    before = {row.key: row for row in old.rows}
    pairs = [(before[row.key], row) for row in new.rows if row.key in before]
    if not pairs:
        parser.exit(2, f"{parser.prog}: the two runs have no case in common\n")

    headings = ("Op", "Case", "Dtype", "Clock", "Old us", "New us", "Speed-up", "PyTorch's", "")
    table = Table(*headings, box=None, pad_edge=False)
    for was, now in pairs:
        times = (f"{row.seconds[OURS] * 1e6:,.1f}" for row in (was, now))
        ratios = (_speedup(was, now, name) for name in (OURS, STOCK))
        table.add_row(now.op, now.case, now.dtype, now.clock, *times, *ratios, verdict(was, now))
    out = console()
    out.print(table, soft_wrap=False)
    mean = statistics.geometric_mean(was.seconds[OURS] / now.seconds[OURS] for was, now in pairs)
    slower = sum(verdict(was, now) == "slower" for was, now in pairs)
    out.print(f"Geometric mean {mean:.2f}x. Cases: {len(pairs)}. Slower: {slower}.")
    if unpaired := len(before.keys() ^ {row.key for row in new.rows}):
        out.print(f"Cases in only one of the runs: {unpaired}.")
    if old.chip != new.chip:
        out.print(f"The chips differ: {old.chip}, then {new.chip}. This does not compare the code.")
    return int(slower > 0)


if __name__ == "__main__":
    raise SystemExit(main())
