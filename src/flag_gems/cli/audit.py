"""Compile the kernels for a chip, with no device, and check their machine code."""

import argparse
import collections
import os
from dataclasses import asdict
from typing import Any

from rich.progress import track
from rich.table import Table
from rich.text import Text

from flag_gems.backends import Target, named_target, require_stack, target_names
from flag_gems.backends.files import UnknownNameError, not_among
from flag_gems.cli.output import FAILED, console, print_json
from flag_gems.install.environment import RequestError

_DTYPES = ("bfloat16", "float16", "float32")
_MAIN = "import sys; from flag_gems.cli.main import main; sys.exit(main())"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", required=True, help="the chip: sm_80, sm_89, sm_90, sm_100, gfx942, ascend910b, ..."
    )
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    parser.add_argument("--dtype", action="append", choices=_DTYPES, help="only this dtype; may be repeated")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--sample", type=_positive, metavar="N", help="compile each kernel at most N ways")
    extent.add_argument(
        "--exhaustive",
        action="store_true",
        help="try every case, not one a kernel, unaligned, strided, with 64-bit indices and with TF32",
    )
    extent.add_argument(
        "--roofline",
        choices=("training", "decoding"),
        help="compile nothing; list the work of each call in that step of Llama-3.2-1B (needs transformers)",
    )
    parser.add_argument(
        "--jobs", type=_positive, metavar="N", help="compile N kernels at once (default: one for each core)"
    )


def run(arguments: argparse.Namespace) -> int:
    require_stack()
    from flag_gems.ops.catalog import OPS
    from flag_gems.toolkit.audit import ascend, survey
    from flag_gems.toolkit.audit.calls import launch_check_call, plan_calls
    from flag_gems.toolkit.audit.inspection import ASCEND, COMPILERS
    from flag_gems.toolkit.audit.survey import build_report

    target = named_target(arguments.target)
    if arguments.roofline:
        return show(arguments.roofline, target, arguments.json)
    if target.compiler not in COMPILERS:
        offered = [name for name in target_names() if named_target(name).compiler in COMPILERS]
        raise RequestError(f"no compiler for {target.name} runs without its device; try {', '.join(offered)}")
    for name in arguments.op or ():
        if name not in OPS:
            raise UnknownNameError(f"unknown op {name!r}; {not_among(name, OPS)}")
    ops = [op for name, op in OPS.items() if name in (arguments.op or OPS)]
    dtypes = _dtypes(arguments.dtype, target)

    if target.compiler == ASCEND and not ascend.has_ascend_compiler():
        venv = ascend.location()
        with console(stderr=True).status(f"Setting up Ascend's compiler in {venv}"):
            ascend.prepare(venv)
        return ascend.run_python(venv, ["-c", _MAIN, *_as_words(arguments)])

    calls = list(plan_calls(ops, dtypes, target, arguments.exhaustive))
    if not calls:
        raise RequestError(
            f"{', '.join(op.name for op in ops)}: no cases are declared in {', '.join(dtypes)}"
        )
    if not arguments.op:
        calls.append(launch_check_call(target))
    kernels = survey.distinct_kernels(calls, target)
    if arguments.sample:
        kernels = survey.sample(kernels, arguments.sample)
    jobs = arguments.jobs or len(os.sched_getaffinity(0))
    inspections = track(
        survey.inspect_all([kernel.launch for kernel in kernels], target, jobs),
        f"Compiling for {target.name}",
        total=len(kernels),
        console=console(stderr=True),
        transient=True,
        auto_refresh=False,  # Workers are forked, which no other thread should be running through.
    )
    report = build_report(target, calls, kernels, list(inspections))
    if arguments.json:
        print_json(report)
    else:
        _print(report)
    return 0 if report["ok"] else FAILED


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _dtypes(wanted: list[str] | None, target: Target) -> list[str]:
    if lacking := set(wanted or ()) - target.dtypes:
        raise RequestError(f"{target.name} has no {' or '.join(sorted(lacking))}")
    return [name for name in _DTYPES if name in (wanted or target.dtypes)]


def _as_words(arguments: argparse.Namespace) -> list[str]:
    words = ["audit"]
    for name, value in vars(arguments).items():
        if value is True:
            words.append(f"--{name}")
        elif value and not callable(value):
            words += [f"--{name}={item}" for item in (value if isinstance(value, list) else [value])]
    return words


def _print(report: dict[str, Any]) -> None:
    kernels, out = report["kernels"], console()
    readable = any(kernel["code"] for kernel in kernels)
    headings = (
        ("Regs", "Stack", "Shared", "Occupancy", "Matrix", "TMA", "Loads", "Stores") if readable else ()
    )
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for heading in ("Kernel", "First call", *headings, "Bytes", "Result"):
        table.add_column(heading, overflow="fold")
    problems = [f"{_call(call)}: declined: {call['reason']}" for call in report["declined"]]
    for kernel in kernels:
        call, findings = kernel["calls"][0], kernel["findings"]
        cells = _cells(kernel["code"], report["shared_limit"]) if kernel["code"] else [""] * len(headings)
        failed = " ".join(dict.fromkeys(finding["check"] for finding in findings))
        traffic = f"{call['moved_bytes'] / max(call['least_bytes'], 1):.2f}x"
        result = Text(failed, "bold red") if failed else Text("ok", "green")
        table.add_row(kernel["name"], _call(call), *cells, traffic, result)
        problems += [f"{kernel['name']} in {_call(call)}: {x['check']}: {x['message']}" for x in findings]
    out.print(table, soft_wrap=False)
    out.print("", *problems, sep="\n")
    counts = f"{_counted(len(problems), 'finding')} in {_counted(len(kernels), 'kernel')}"
    out.print(f"{counts} compiled for {report['target']} with Triton {report['triton']}. None was run.")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _call(call: dict[str, Any]) -> str:
    return f"{call['op']} {call['dtype']} {call['case']}"


def _cells(code: dict[str, Any], shared_limit: int) -> list[str]:
    def widths(counts: dict[int, int]) -> str:
        return " ".join(f"{count}x{bits}" for bits, count in counts.items()) or "-"

    return [
        str(code["registers"]),
        str(code["stack_bytes"]),
        f"{-(-code['shared_bytes'] // 1024)}/{shared_limit // 1024}K",
        f"{code['resident_programs']}, {code['occupancy']:.0%}",
        " ".join(f"{count} {name}" for name, count in code["matrix"].items()) or "-",
        f"{code['tma_loads']}+{code['tma_stores']}" if code["tma_loads"] or code["tma_stores"] else "-",
        widths(code["loads"]),
        widths(code["stores"]),
    ]


# Prints `flaggems audit --roofline`.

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
