"""`flaggems`: one module a command, each with a docstring, `add_arguments` and `run`.

A command's module imports torch only inside `run`, so that `--help` works without it.
"""

import argparse
from collections.abc import Sequence

from flag_gems import __version__
from flag_gems.cli import audit, doctor, new_op, ops, pack, run, tune, verify
from flag_gems.cli.output import exit_code

COMMANDS = {
    "audit": audit,
    "doctor": doctor,
    "new-op": new_op,
    "ops": ops,
    "pack": pack,
    "run": run,
    "tune": tune,
    "verify": verify,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="flaggems",
        description="Tools for flag_gems. To install torch and Triton, see flaggems-setup.",
        epilog="Exit status: 0 on success, 1 if the command finds or meets a failure, 2 for a bad request.",
    )
    parser.add_argument("--version", action="version", version=f"flaggems {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    return exit_code(parser.prog, lambda: arguments.run(arguments))
