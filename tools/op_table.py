"""Rewrites docs/op-list.md from the ops' declarations."""

import itertools
from pathlib import Path

from flag_gems.backends import named_target
from flag_gems.toolkit.inventory import inventory, short_dtypes

PAGE = Path(__file__).parents[1] / "docs/op-list.md"


def page() -> str:
    entries = inventory(named_target("sm_90"))
    overloads = sum(len(entry.overloads) for entry in entries)
    lines = [
        "# Every op",
        "",
        f"{len(entries)} ops serve {overloads} ATen overloads. The dtypes are "
        "those on sm_90; `flaggems ops` lists this machine's.",
        "An op with no overload is reached through a [function](api.md), or is another's backward pass.",
        "[Light](usage.md#which-calls-run-on-triton) ops are marked ○.",
        "`python tools/op_table.py` writes this page.",
    ]
    for family, members in itertools.groupby(entries, lambda entry: entry.family):
        lines += ["", f"## {family}", "", "| Op | ATen overloads | Dtypes |", "|---|---|---|"]
        for entry in members:
            name = f"`{entry.name}`" + ("" if entry.heavy else " ○")
            served = ", ".join(f"`{overload}`" for overload in entry.overloads)
            lines.append(f"| {name} | {served} | {short_dtypes(entry.dtypes)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
