"""Build, install, list, rank and remove op packs."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.table import Table

from flag_gems.backends import ConfigError, named_target, require_stack
from flag_gems.backends.files import not_among
from flag_gems.cli.output import FAILED, console, print_json
from flag_gems.install.environment import InstallError, RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(function: Any) -> Any:
        text = function.__doc__
        own = actions.add_parser(
            function.__name__.strip("_"), help=text, description=text, allow_abbrev=False
        )
        own.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
        own.set_defaults(action=function)
        return own.add_argument

    add = action(_build)
    add("folder", nargs="?", type=_path, metavar="FOLDER", help="a project; leave out for --shapes alone")
    add("--target", **_LISTED, help="also precompile, for chips such as sm_90,sm_80")
    add("--shapes", type=_path, metavar="FILE", help="precompile the calls that FLAGGEMS_RECORD_SHAPES noted")
    add("--name", help="the pack's name, where there is no FOLDER (default: recorded)")
    add("--vendor", help="in place of the manifest's")
    add("--op", **_LISTED, help="only these ops")
    add("--dtype", **_LISTED, help="only these floating dtypes")
    add("--out", type=_path, metavar="FOLDER", help="for the wheel and the logs (default: FOLDER/dist)")
    add("--keep-going", action="store_true", help="carry on past a target that fails")
    add("--keep-intermediate", action="store_true", help="keep each kernel's IR and assembly")
    add("--jobs", type=int, metavar="N", help="compile N kernels at once (default: one for each core)")

    in_folder = {"type": _path, "help": "a folder for FLAGGEMS_PACK_PATH, in place of the environment"}
    add = action(_install)
    add("wheel", type=_path, metavar="WHEEL")
    add("--folder", **in_folder)
    action(_list)
    add = action(_priority)
    add("names", nargs="?", metavar="A,B", help="best first; leave out to show the list")
    add("--reset", action="store_true", help="empty the list, so that packs rank by name")
    add = action(_uninstall)
    add("name", metavar="NAME")
    add("--folder", **in_folder)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


_LISTED = {"type": _names, "action": "extend", "metavar": "A,B"}


def run(arguments: argparse.Namespace) -> int:
    require_stack()
    try:
        return arguments.action(arguments)
    except OSError as error:
        raise InstallError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


def _say(arguments: argparse.Namespace, facts: dict[str, Any], *lines: str) -> int:
    if arguments.json:
        print_json(facts)
    else:
        console().print(*lines, sep="\n")
    return 0


def _note(text: str) -> None:
    print(f"flaggems: {text}", file=sys.stderr)


def _build(arguments: argparse.Namespace) -> int:
    """Make a wheel of a project, or of the kernels that a recorded run needs."""
    from flag_gems.toolkit.packs.building import Options, build_pack
    from flag_gems.toolkit.scaffold.project import bare_project, checked_vendor, write_project

    for wrong, cause in (
        (not (arguments.folder or arguments.shapes), "name a project's FOLDER, or --shapes"),
        (arguments.shapes and not arguments.target, "--shapes needs --target, the chips to compile for"),
        (arguments.folder and arguments.name, "--name is for a pack with no FOLDER; a project has its own"),
        (arguments.jobs is not None and arguments.jobs < 1, "--jobs must be 1 or more"),
    ):
        if wrong:
            raise RequestError(cause)
    options = Options(
        out=arguments.out or (arguments.folder or Path()) / "dist",
        targets=list(map(named_target, dict.fromkeys(arguments.target or ()))),
        shapes=arguments.shapes,
        vendor=arguments.vendor and checked_vendor(arguments.vendor),
        ops=arguments.op or (),
        dtypes=list(dict.fromkeys(arguments.dtype or ())),
        keep_going=arguments.keep_going,
        keep_intermediate=arguments.keep_intermediate,
        jobs=arguments.jobs or len(os.sched_getaffinity(0)),
    )
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.folder:
            write_project(bare_project(arguments.name or "recorded"), Path(scratch))
        built = build_pack(arguments.folder or Path(scratch), options)
    logs = {target.name: options.log(target) for target in options.targets}
    _say(
        arguments,
        {"wheel": built.wheel and str(built.wheel), "kernels": built.kernels, "failures": built.failures},
        *(f"{name}: {count} compiled. Log: {logs[name]}" for name, count in built.kernels.items()),
        *(f"{name} FAILED: {cause}. Log: {logs[name]}" for name, cause in built.failures.items()),
        f"Built {built.wheel}"
        if built.wheel
        else "No wheel was built. --keep-going leaves such a target out.",
    )
    return FAILED if built.failures else 0


def _install(arguments: argparse.Namespace) -> int:
    """Install or upgrade a pack from its wheel."""
    from flag_gems.runtime.packs.discovery import PATH_VARIABLE, path_folders
    from flag_gems.toolkit.packs.installing import install, read_wheel

    wheel, folder = read_wheel(arguments.wheel), arguments.folder and arguments.folder.resolve()
    install(wheel, folder)
    if folder and folder not in path_folders():
        _note(f"to use it, add {folder} to {PATH_VARIABLE}")
    place = str(folder or sys.prefix)
    facts = {"name": wheel.pack, "version": wheel.version, "into": place}
    return _say(arguments, facts, f"Installed {wheel.pack} {wheel.version} into {place}.")


def _uninstall(arguments: argparse.Namespace) -> int:
    """Remove a pack."""
    from flag_gems.runtime.packs.discovery import read_priority
    from flag_gems.toolkit.packs.installing import uninstall

    name = arguments.name
    uninstall(name, arguments.folder)
    try:
        if not arguments.folder and name in read_priority():
            _note(f"the priority list still names {name}; `flaggems pack priority` sets a new one")
    except ConfigError as error:
        _note(str(error))
    return _say(arguments, {"name": name}, f"Removed {name}.")


def _priority(arguments: argparse.Namespace) -> int:
    """Show or set the order in which installed packs are asked."""
    from flag_gems.runtime.packs.discovery import (
        fault,
        installed_packs,
        priority_path,
        read_priority,
        write_priority,
    )

    if arguments.reset and arguments.names is not None:
        raise RequestError("give a list or --reset, not both")
    if arguments.reset or arguments.names is not None:
        names, installed = (
            [] if arguments.reset else _names(arguments.names),
            [x.name for x in installed_packs()],
        )
        if cause := fault(names):
            raise RequestError(f"{cause}; the list is unchanged")
        if absent := [name for name in names if name not in installed]:
            advice = not_among(absent[0], installed) if installed else "there is none"
            raise RequestError(f"the list is unchanged, since no pack {absent[0]!r} is installed; {advice}")
        try:
            read_priority()
        except ConfigError as error:
            _note(f"replacing a list that was not valid. {error}")
        write_priority(names)
    names = list(read_priority())
    line = (
        f"Priority: {', '.join(names)}." if names else "No priority is set, so installed packs rank by name."
    )
    return _say(arguments, {"priority": names, "file": str(priority_path())}, line)


def _list(arguments: argparse.Namespace) -> int:
    """List the packs, best first, and say why any is skipped."""
    from flag_gems.toolkit.inventory import pack_inventory

    packs = pack_inventory()
    if arguments.json or not packs:
        return _say(arguments, {"packs": packs}, "There are no packs.")
    columns = ("name", "version", "vendor", "ops", "dtypes", "precompiled", "folder")
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column.capitalize(), overflow="fold")
    for pack in packs:
        table.add_row(*(", ".join(x) if isinstance(x, list) else x for x in map(pack.get, columns)))
    out = console()
    out.print(table, soft_wrap=False)
    for pack in packs:
        if pack["problem"]:
            out.print(f"{pack['name']} is skipped: {pack['problem']}")
    return 0
