"""Install the torch and the Triton that a backend needs into the current environment."""

import argparse
import signal
from collections.abc import Sequence
from dataclasses import asdict
from shlex import quote

from rich.table import Table

from flag_gems import __version__
from flag_gems.backends.backend import COMPILERS, HEADINGS, Backend, as_record, as_row
from flag_gems.backends.catalog import catalog
from flag_gems.cli.output import console, exit_code, print_json
from flag_gems.install.choice import choose_backend, choose_compilers, choose_locations
from flag_gems.install.environment import Environment, InstallError, RequestError, UndoError
from flag_gems.install.installer import find_installer
from flag_gems.install.setup import Setup


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="flaggems-setup",
        description=__doc__,
        epilog="Exit status: 0 on success, 1 if a step failed, 2 for a bad request.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("backend", nargs="?", metavar="BACKEND", help="default: the one installed before, else detected")
    add("--list", action="store_true", help="show the backends and how far each is verified")
    add("--dry-run", action="store_true", help="print the steps and change nothing")
    add("--compiler", choices=COMPILERS, help="default: $COMPILER, else FlagTree where it can be had")
    add("--pip", metavar="CMD", help="the installer, such as 'uv pip' or 'pip'; default: uv, else pip")
    add(
        "--index",
        action="append",
        default=[],
        metavar="NAME=LOCATION",
        help="take the packages of the index 'vendor' or 'pypi' from a mirror's URL or a folder of wheels",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("--version", action="version", version=f"flaggems-setup {__version__}")
    arguments = parser.parse_args(argv)
    return exit_code(parser.prog, lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        backends = (
            [catalog().backend(arguments.backend)] if arguments.backend else catalog().backends.values()
        )
        _list(list(backends), arguments.json)
        return 0
    environment = Environment.current()
    chosen = choose_backend(arguments.backend, environment.prefix)
    setup = Setup(
        backend=chosen.backend,
        compilers=choose_compilers(chosen.backend, arguments.compiler),
        locations=choose_locations(chosen.backend, arguments.index),
        environment=environment,
        installer=find_installer(arguments.pip, environment.python),
    )
    if not arguments.backend:
        console(stderr=True).print(f"Chose {chosen.backend.name}: {chosen.reason}.")
    (_dry_run if arguments.dry_run else _install)(setup, arguments.json)
    return 0


def _list(backends: list[Backend], as_json: bool) -> None:
    if as_json:
        print_json([as_record(backend) for backend in backends])
        return
    table = Table(*HEADINGS, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for backend in backends:
        table.add_row(*as_row(backend))
    console().print(table, soft_wrap=False)


def _dry_run(setup: Setup, as_json: bool) -> None:
    steps = setup.steps()
    if as_json:
        print_json({"backend": setup.backend.name, "compiler": setup.compilers[0], "steps": steps})
    else:
        print(f"{setup.backend.name} with {setup.compilers[0]}, in {setup.environment.prefix}:")
        print("\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1)) or "Nothing to do.")
    # Last, so that the steps can be read from any Python.
    setup.check()


def _install(setup: Setup, as_json: bool) -> None:
    messages = console(stderr=True)
    # Being stopped must undo a half-made swap, as Ctrl-C does.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    try:
        with messages.status(""):
            outcome = setup.run(messages.print, lambda text: messages.print(text, style="yellow"))
    except (RequestError, UndoError):
        raise
    except InstallError as error:
        raise InstallError(f"{error}\nThe environment is as it was.") from None
    if as_json:
        print_json(asdict(outcome))
        return
    for warning in outcome.warnings:
        messages.print(f"Warning: {warning}", style="yellow")
    versions = ", ".join(f"{name} {version}" for name, version in outcome.versions.items())
    print(f"{outcome.backend} is {'installed' if outcome.changed else 'up to date'}: {versions}.")
    if outcome.changed:
        script = setup.environment.activation_script
        activate = f"source {quote(str(script))} && " if script.exists() else ""
        print(f"To try it on this machine: {activate}flaggems doctor")


if __name__ == "__main__":
    raise SystemExit(main())
