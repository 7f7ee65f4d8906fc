"""Time each op's variants and PyTorch's kernel on this device, and save the results for later runs."""

import argparse
import math
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from flag_gems.backends import ConfigError, Target, active_backend
from flag_gems.cli.output import FAILED, console, print_json
from flag_gems.toolkit.tune.workers import usual_jobs

if TYPE_CHECKING:
    from flag_gems.toolkit.tune.contest import Outcome
    from flag_gems.toolkit.tune.tasks import Task
    from flag_gems.toolkit.tune.tuner import Summary


def seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, found {text!r}")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--op", action="append", metavar="NAME", help="only this op and its backward; may be repeated"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--dtype",
        action="append",
        choices=("bfloat16", "float16", "float32"),
        help="may be repeated (default: bfloat16 where the chip has it; the 16-bit types share results)",
    )
    source.add_argument(
        "--shapes", metavar="FILE", help="tune for these calls, as recorded under FLAGGEMS_RECORD_SHAPES=FILE"
    )
    parser.add_argument(
        "--budget",
        type=seconds,
        default=math.inf,
        metavar="SECONDS",
        help="stop after this long; the next run continues",
    )
    parser.add_argument(
        "--jobs",
        type=_count,
        default=usual_jobs(),
        metavar="N",
        help="processes that compile (default: %(default)s)",
    )
    parser.add_argument("--again", action="store_true", help="also measure what your table already holds")


def run(arguments: argparse.Namespace) -> int:
    from flag_gems.runtime.engine import current_engine
    from flag_gems.runtime.tuning import user_table_path
    from flag_gems.toolkit.measure.clocks import device_clock, local_device
    from flag_gems.toolkit.tune.contest import Contest
    from flag_gems.toolkit.tune.store import Store
    from flag_gems.toolkit.tune.tuner import showing_progress, tune

    device, executor, dry_run = local_device(), current_engine().executor, active_backend().interpreted
    target = executor.target(device)
    tasks = _tasks(arguments, target, dry_run)
    chip = target.device_name or target.name
    with tempfile.TemporaryDirectory() as discarded, showing_progress(console(stderr=True)) as show:
        store = Store(Path(discarded, "table.json") if dry_run else user_table_path(chip), chip)
        summary = tune(
            tasks,
            Contest(executor, device, device_clock(device), dry_run),
            store,
            budget=arguments.budget,
            jobs=arguments.jobs,
            again=arguments.again,
            on_progress=show,
        )
    table = store.path if store.writable and not dry_run and store.path.exists() else None
    if arguments.json:
        print_json(_as_json(summary, chip, table, dry_run))
    else:
        _print(summary, table, dry_run)
    return 0 if store.writable and not any(outcome.faults for outcome in summary.outcomes) else FAILED


def _tasks(arguments: argparse.Namespace, target: Target, dry_run: bool) -> list["Task"]:
    import torch

    from flag_gems.runtime.shapes_file import read_shapes
    from flag_gems.toolkit.measure.clocks import training_dtype
    from flag_gems.toolkit.measure.workloads import declared_workloads, selected_ops
    from flag_gems.toolkit.tune.tasks import make_tasks

    ops = selected_ops(arguments.op)
    if arguments.shapes is not None:
        workloads = [workload for workload in read_shapes(arguments.shapes) if workload.op in ops]
    else:
        dtypes = [getattr(torch, name) for name in arguments.dtype or ()] or [training_dtype(target)]
        workloads = list(declared_workloads(ops, dtypes, "tiny" if dry_run else "full"))
    tasks, declined = make_tasks(workloads, target)
    for workload, reason in declined:
        console(stderr=True).print(f"Leaving out {workload.op.name}, {workload.case.label}: {reason}")
    if not tasks:
        raise ConfigError(f"{arguments.shapes or 'the selection'} has no call that can be tuned here")
    return tasks


def _as_json(summary: "Summary", chip: str, table: Path | None, dry_run: bool) -> dict[str, Any]:
    unmeasured = {"entry": None, "heuristic_microseconds": None} if dry_run else {}
    return {
        "format": 1,
        "chip": chip,
        "rehearsal": dry_run,
        "table": table and str(table),
        "already_tuned": summary.already_tuned,
        "remaining": summary.remaining,
        "passed_over": [task.key for task in summary.passed_over],
        "device_died": summary.device_died,
        "classes": [asdict(outcome) | unmeasured for outcome in summary.outcomes],
    }


def _figures(outcome: "Outcome", dry_run: bool) -> tuple[str, ...]:
    from flag_gems.runtime.policy import is_ahead

    if outcome.entry is None or dry_run:
        return "", "", "", outcome.skipped or ("not measured" if outcome.entry else "failed")
    ours, native = outcome.entry.microseconds, outcome.entry.native_microseconds
    gain = f"{outcome.heuristic_microseconds / ours:.2f}x" if outcome.heuristic_microseconds else ""
    return (
        f"{ours:.1f}",
        gain,
        f"{native / ours:.2f}x",
        "Triton" if is_ahead(ours, native) else "PyTorch",
    )


def _print(summary: "Summary", table: Path | None, dry_run: bool) -> None:
    out = console()
    headings = ("Op", "Case", "Variants", "us", "vs heuristic", "vs PyTorch", "Faster")
    rows = Table(*headings, box=None, pad_edge=False)
    for outcome in summary.outcomes:
        variants = f"{outcome.timed} of {outcome.timed + len(outcome.dropped) + len(outcome.faults)}"
        rows.add_row(outcome.op, outcome.case, variants, *_figures(outcome, dry_run))
    if rows.rows:
        out.print(rows, soft_wrap=False)
    for outcome in summary.outcomes:
        for fault in outcome.faults:
            out.print(f"Fault in {outcome.op}, {outcome.case}: {fault}")
    for task in summary.passed_over:
        op, label = task.workload.op.name, task.workload.case.label
        out.print(f"Passed over {op}, {label}: it killed an earlier run. --again tries it.")
    tuned = sum(outcome.entry is not None for outcome in summary.outcomes)
    if dry_run:
        out.print(f"Shape classes tried: {tuned}. The interpreter's timings are not speed, so none is kept.")
    else:
        out.print(f"Shape classes tuned now: {tuned}. Earlier: {summary.already_tuned}.")
    if table:
        out.print(f"The table is {table}")
    if summary.remaining:
        out.print(f"Shape classes left: {summary.remaining}. Run the command again to continue.")
