"""List each op with its ATen overloads and dtypes."""

import argparse
from dataclasses import asdict

from rich.table import Table

from flag_gems.backends import active_backend, device_target, named_target, require_stack
from flag_gems.backends.files import UnknownNameError
from flag_gems.cli.output import console, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text", nargs="?", default="", help="only ops whose name, family or overload has this, or this pack's"
    )
    parser.add_argument("--target", metavar="NAME", help="a chip of backends.yaml (default: this machine's)")


def run(arguments: argparse.Namespace) -> int:
    require_stack()
    from flag_gems.toolkit.inventory import inventory, short_dtypes

    target = named_target(arguments.target) if arguments.target else device_target(active_backend(), 0)
    entries = [
        entry
        for entry in inventory(target)
        if any(arguments.text in name for name in (entry.name, entry.family, *entry.overloads))
        or (arguments.text in entry.providers)
    ]
    if not entries:
        raise UnknownNameError(f"no op, family or overload has {arguments.text!r} in its name")
    if arguments.json:
        print_json({"target": target.name, "ops": [asdict(entry) for entry in entries]})
        return 0
    table = Table("Family", box=None, pad_edge=False)
    for heading in ("Op", "ATen overloads", "Dtypes", "Served by"):
        table.add_column(heading, overflow="fold")
    for entry in entries:
        overloads, providers = ", ".join(entry.overloads), ", ".join(entry.providers)
        table.add_row(entry.family, entry.name, overloads, short_dtypes(entry.dtypes), providers)
    out = console()
    out.print(table, soft_wrap=False)
    out.print(
        f"\n{len(entries)} ops and {sum(len(x.overloads) for x in entries)} overloads, on {target.name}."
    )
    return 0
