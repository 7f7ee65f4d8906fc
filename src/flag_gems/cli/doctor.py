"""Check the driver, the packages and the SDK, and run one kernel."""

import argparse
from dataclasses import asdict

from rich.table import Table
from rich.text import Text

from flag_gems.cli.output import FAILED, console, print_json
from flag_gems.toolkit.doctor import examine

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes only --json, which every command has."""


def run(arguments: argparse.Namespace) -> int:
    with console(stderr=True).status("Checking"):
        checks = examine()
    healthy = all(check.status != "failed" for check in checks)
    if arguments.json:
        print_json({"ok": healthy, "checks": [asdict(check) for check in checks]})
        return 0 if healthy else FAILED
    table = Table("Check", "Status", box=None, pad_edge=False)
    table.add_column("Found", overflow="fold")
    for check in checks:
        table.add_row(check.name, Text(check.status, _COLOURS[check.status]), check.detail)
    out = console()
    out.print(table, soft_wrap=False)
    if fixes := dict.fromkeys(check.fix for check in checks if check.fix):
        out.print("\nTo mend:", *(f"  {fix}" for fix in fixes), sep="\n")
    return 0 if healthy else FAILED
