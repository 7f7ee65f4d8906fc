"""Prints `flaggems audit --roofline`."""

import collections
from dataclasses import asdict

from rich.table import Table

from flag_gems.backends import Target
from flag_gems.cli.output import console, print_json

_CAVEAT = "This is a model from plans, not a measurement."


def show(step: str, target: Target, as_json: bool) -> int:
    from flag_gems.toolkit.roofline.listing import listing
    from flag_gems.toolkit.roofline.steps import BATCH, LENGTH, STEPS

    ours, stock = STEPS[step](target), STEPS[step](None)
    lines = listing(ours, target)
    totals = {
        side: {"launches": sum(call.launches for call in footprint.calls), "peak_bytes": footprint.peak}
        for side, footprint in (("flag_gems", ours), ("PyTorch", stock))
    }
    if as_json:
        print_json(
            {"format": 1, "note": _CAVEAT, "totals": totals, "lines": [asdict(line) for line in lines]}
        )
        return 0
    table = Table("Op", "Shapes", "Kernels", box=None, pad_edge=False)
    for heading in ("Calls", "GFLOP", "MB", "Of least", "Bound", "Share"):
        table.add_column(heading, justify="right")
    for line in lines:
        counts = collections.Counter(line.kernels).items()
        kernels = " ".join(name if count == 1 else f"{count}*{name}" for name, count in counts)
        figures = f"{line.flops / 1e9:,.0f}", f"{line.moved_bytes / 1e6:,.0f}"
        excess = f"{line.moved_bytes / max(line.least_bytes, 1):.2f}x"
        work = (*figures, excess, line.bound, f"{line.share:.1%}") if kernels else ()
        table.add_row(line.op, line.shapes, kernels or "not planned", str(line.calls), *work)
    out = console()
    out.print(f"Llama-3.2-1B, {step}, {BATCH} x {LENGTH} tokens, bf16, on {target.name}. {_CAVEAT}\n")
    out.print(table, "", soft_wrap=False)
    for side, total in totals.items():
        out.print(f"{side}: {total['launches']} launches, {total['peak_bytes'] / 2**30:.1f} GiB at the peak")
    return 0
