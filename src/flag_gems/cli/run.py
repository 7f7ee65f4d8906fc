"""Run an unchanged Python script under flag_gems.enable(), and report what ran."""

import argparse
import contextlib
import json
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import flag_gems
from flag_gems.backends import require_stack
from flag_gems.cli.output import FAILED, console
from flag_gems.cli.tune import seconds
from flag_gems.install.environment import RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="compare each call on Triton with PyTorch's result"
    )
    parser.add_argument("--policy", choices=("auto", "triton"), help="default: auto, or triton with --check")
    parser.add_argument(
        "--exclude", action="append", metavar="OP", help="leave it to PyTorch; may be repeated"
    )
    parser.add_argument(
        "--replay", action=argparse.BooleanOptionalAction, help="use CUDA graphs where the host bounds a step"
    )
    parser.add_argument(
        "--unpad",
        action=argparse.BooleanOptionalAction,
        help="skip padding: the script uses no masked position",
    )
    parser.add_argument("--precision", choices=("fp8",), help="multiply the layers' weights in FP8")
    parser.add_argument("--tune", action="store_true", help="measure the script's calls between its steps")
    parser.add_argument("--budget", type=seconds, metavar="SECONDS", help="for --tune (default: 60)")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def run(arguments: argparse.Namespace) -> int:
    """The report goes to stderr, so the script's output stays its own."""
    if not arguments.script.is_file():
        raise RequestError(f"there is no script at {arguments.script}")
    if arguments.budget and not arguments.tune:
        raise RequestError("--budget is the time for --tune, which was not given")
    if arguments.check and arguments.replay:
        raise RequestError("--check compares each call, and --replay makes none; give one of them")
    require_stack()
    from flag_gems.dispatch import between_steps
    from flag_gems.toolkit.crosscheck import Ledger

    ledger = Ledger()
    with contextlib.ExitStack() as stack:
        if arguments.check:
            os.environ["USE_C_EXTENSION"] = "0"  # What C++ replays never reaches the check.
            stack.enter_context(ledger.checking())
        policy = arguments.policy or ("triton" if arguments.check else None)
        replay, tune = False if arguments.check else arguments.replay, arguments.budget or arguments.tune
        flag_gems.enable(
            unused=arguments.exclude,
            policy=policy,
            replay=replay,
            unpad=arguments.unpad,
            precision=arguments.precision,
            tune=tune,
        )
        status = _execute(arguments.script, arguments.arguments)
        if arguments.tune and not status:
            between_steps.call_back()  # A script with no optimizer is measured now, for its next run.
        flag_gems.disable()
    sys.stdout.flush()
    if arguments.json:
        report: dict[str, Any] = {"ops": {name: asdict(counts) for name, counts in flag_gems.stats().items()}}
        report |= {"checked": ledger.calls, "disagreements": ledger.disagreements} if arguments.check else {}
        print(json.dumps(report), file=sys.stderr)
    else:
        flag_gems.report(sys.stderr)
        if arguments.check:
            console(stderr=True).print(str(ledger))
    return status or (FAILED if ledger.disagreements else 0)


def _execute(script: Path, arguments: Sequence[str]) -> int:
    """As `python script arguments` would, down to the exit status."""
    sys.argv[:], sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return FAILED
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else FAILED
    return 0
