"""Compare an op with its reference over dtypes, awkward sizes, strides and special values."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from flag_gems.backends import active_backend, named_target, require_stack
from flag_gems.cli.output import FAILED, console, print_json
from flag_gems.install.environment import RequestError

if TYPE_CHECKING:
    from flag_gems.toolkit.verify.outcomes import Machine

_FLOATS = ("float16", "bfloat16", "float32")
_DTYPES = (*_FLOATS, "float64", "uint8", "int8", "int16", "int32", "int64", "bool")
_MOST_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="OP_OR_FOLDER", help="an op's name, or a project's folder")
    parser.add_argument(
        "--dtype",
        action="append",
        choices=_DTYPES,
        metavar="NAME",
        help=f"may be repeated (default: {', '.join(_FLOATS)})",
    )
    parser.add_argument("--target", metavar="NAME", help="run this chip's plans, in the interpreter")
    golden = parser.add_mutually_exclusive_group()
    golden.add_argument("--save-golden", type=Path, metavar="FILE", help="keep the inputs and right answers")
    golden.add_argument("--golden", type=Path, metavar="FILE", help="use those, and not the reference")


def run(arguments: argparse.Namespace) -> int:
    require_stack()
    from flag_gems.toolkit.verify.outcomes import outcome
    from flag_gems.toolkit.verify.report import op_report
    from flag_gems.toolkit.verify.trials import Trial, subjects, trials

    if arguments.golden or arguments.save_golden:  # Only these need safetensors.
        from flag_gems.toolkit.verify.golden import read_golden, write_golden

    machine = _machine(arguments.target)
    target = machine.executor.target(machine.device)
    dtypes = list(dict.fromkeys(arguments.dtype or (name for name in _FLOATS if name in target.dtypes)))
    golden = read_golden(arguments.golden.expanduser()) if arguments.golden else None
    reports, made = [], {}
    for subject in subjects(arguments.subject):
        name = subject.op.name
        if golden is None:
            calls = [each for dtype in dtypes for each in trials(subject, dtype)]
        elif name in golden:
            calls = [each for each in golden[name] if not arguments.dtype or each.dtype in dtypes]
        else:
            raise RequestError(f"{arguments.golden} has no data for {name}, only for {', '.join(golden)}")
        made[name] = [each for each in calls if isinstance(each, Trial)]
        results = [outcome(subject, each, machine) if isinstance(each, Trial) else each for each in calls]
        reports.append(op_report(name, results))
    if arguments.save_golden:
        write_golden(arguments.save_golden.expanduser(), made)
    where = (
        f"in the interpreter, with the plans of {target.name}"
        if machine.traced
        else f"on {target.device_name}"
    )
    ok = all(report["ok"] for report in reports)
    if arguments.json:
        print_json({"ok": ok, "target": target.name, "interpreted": machine.traced, "ops": reports})
    for report in () if arguments.json else reports:
        _print(report, "in the interpreter" if target.name == "interpreter" else where)
    return 0 if ok else FAILED


def _machine(target: str | None) -> "Machine":
    from flag_gems.runtime.device_executor import DeviceExecutor
    from flag_gems.toolkit.measure.clocks import local_device
    from flag_gems.toolkit.verify.outcomes import Machine, interpreter

    if target or active_backend().interpreted:
        return interpreter(named_target(target or active_backend().targets[-1]))
    return Machine(DeviceExecutor(active_backend()), local_device(), traced=False)


def _print(report: dict[str, Any], where: str) -> None:
    out, failures = console(), report["failures"]
    out.print(f"{report['op']}, {where}")
    table = Table("Dtype", box=None, pad_edge=False)
    for heading in ("Calls", "Failed", "Mismatches", "Max error", "Mean error"):
        table.add_column(heading, justify="right")
    table.add_column("Largest error", overflow="fold")
    for dtype, row in report["dtypes"].items():
        counts = str(row["calls"]), str(row["failed"]), f"{row['mismatches']} of {row['elements']}"
        errors = f"{row['max_error']:.2e}", f"{row['mean_error']:.2e}"
        table.add_row(dtype, *counts, *errors, _element(row["worst"]) if row["worst"] else "")
    if table.rows:
        out.print(table, soft_wrap=False)
    for reason, count in list(report["skipped"].items())[:_MOST_SHOWN]:
        out.print(f"Skipped {count}: {reason}")
    if others := sum(list(report["skipped"].values())[_MOST_SHOWN:]):
        out.print(f"Skipped {others} for other reasons, which --json lists.")
    for failure in failures[:_MOST_SHOWN]:
        out.print(f"\n{failure['call']}", *(f"  {line}" for line in _explained(failure)), sep="\n")
    if len(failures) > _MOST_SHOWN:
        out.print(f"\n{len(failures) - _MOST_SHOWN} more calls failed, which --json lists.")
    out.print("", *(f"Pattern: {pattern}." for pattern in report["patterns"]), sep="\n")
    calls = sum(row["calls"] for row in report["dtypes"].values())
    verdict = f"{len(failures)} of {calls} calls failed" if failures else "nothing was compared"
    out.print(f"Passed: {calls} calls." if report["ok"] else f"FAILED: {verdict}.")


def _explained(failure: dict[str, Any]) -> list[str]:
    lines = list(failure["faults"])
    for x in failure["results"]:
        unwritten = f" ({x['unwritten']} never written)" if x["unwritten"] else ""
        errors = f"max error {x['max_error']:.2e}, mean {x['mean_error']:.2e}"
        lines.append(f"result {x['result']}: {x['mismatches']} of {x['elements']} wrong{unwritten}; {errors}")
        lines.append(f"worst: {_element(x['worst'])}")
    return lines


def _element(worst: dict[str, Any]) -> str:
    tile = f", {worst['tile']}" if worst["tile"] else ""
    return f"{worst['got']} for {worst['expected']} at {worst['index']}{tile}"
