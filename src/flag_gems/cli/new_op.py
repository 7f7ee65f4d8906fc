"""Write a project for an op of your own: kernel, planner, reference, tests and README."""

import argparse
import shlex
from pathlib import Path

from flag_gems.backends import require_stack
from flag_gems.cli.output import console, print_json
from flag_gems.install.environment import RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the op's, such as scaled_square")
    parser.add_argument("--kind", required=True, choices=("pointwise", "reduction", "gemm"))
    parser.add_argument("--aten", metavar="OVERLOAD", help="override this op, such as silu or add.Tensor")
    parser.add_argument("--backward", action="store_true", help="also write a kernel for its gradients")
    parser.add_argument("--pack", metavar="NAME", help="the pack's name (default: the op's)")
    parser.add_argument("--vendor", default="", help="who publishes it")
    parser.add_argument("--folder", type=Path, help="where to write (default: the pack's name)")


def run(arguments: argparse.Namespace) -> int:
    require_stack()
    from flag_gems.toolkit.scaffold.project import op_project, sketch_of, write_project

    try:
        sketch = sketch_of(arguments.kind, arguments.aten, arguments.backward)
    except ValueError as error:
        raise RequestError(str(error)) from None
    pack = arguments.pack or arguments.name
    files = op_project(arguments.name, sketch, pack, arguments.vendor)
    folder = (arguments.folder or Path(pack)).expanduser()
    write_project(files, folder)
    if arguments.json:
        print_json({"folder": str(folder), "files": sorted(files), "kernel_is_written": bool(sketch.formula)})
        return 0
    out = console()
    out.print(*(str(folder / name) for name in sorted(files)), "", sep="\n")
    if not sketch.formula:
        out.print(f"The formula of {sketch.aten} is yours to write. Until then, the op declines every call.")
    out.print(f"Next: read {folder / 'README.md'}, and run `flaggems verify {shlex.quote(str(folder))}`.")
    return 0
