"""Checks one call of one op, then times it beside PyTorch and the rivals that its baseline declares."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch
import torch._functorch.config

from benchmark.bench import Bench, Samples, spreads, why_absent
from benchmark.host_path import sample_host_time
from benchmark.run_file import OURS, STOCK, Row
from flag_gems.ops.baselines import BASELINES
from flag_gems.runtime.engine import Refusal, current_engine
from flag_gems.runtime.shapes_file import Workload
from flag_gems.toolkit.measure.check import (
    Binder,
    Check,
    Refused,
    on_triton,
    scratch_arguments,
    torch_settings,
)
from flag_gems.toolkit.measure.clocks import medians
from flag_gems.toolkit.measure.work import dtype_of, least_work


def time_op(bench: Bench, workload: Workload, suite: str = "ops") -> tuple[Row, Samples]:
    """Raises WrongResult or Refused for our side. A rival that fails is left out, with the reason."""
    op, dtype = workload.op, dtype_of(workload)
    with torch_settings(workload), _fresh_compiler(bench.compiled_rivals):
        plan = current_engine().plan(
            op, workload.case.args, workload.case.kwargs, bench.device, weighs_speed=False
        )
        if isinstance(plan, Refusal):
            raise Refused(plan.reason)
        binders, absent = _checked(bench, workload)
        args, kwargs = scratch_arguments(workload, bench.device)
        calls = {name: bind(*args, **kwargs) for name, bind in binders.items()}
        if not BASELINES[op.name].times_stock(*args, **kwargs):
            del calls[STOCK]
        work = least_work(workload, plan)
        if bench.clock_name == "host":
            samples = sample_host_time(bench, workload, calls, lambda: binders[STOCK](*args, **kwargs))
        else:
            samples = bench.sample(calls)
        of_ceiling = None
        if bench.clock_name == "device":
            least = bench.least_seconds(work.flops, work.bytes, work.dtype, workload.tf32)
            of_ceiling = round(least / medians(samples)[OURS], 4)
        peaks = bench.peak_bytes(calls, beyond_inputs=True)
    row = Row(
        suite,
        op.name,
        workload.case.label,
        str(dtype).removeprefix("torch."),
        bench.clock_name,
        medians(samples),
        spreads(samples),
        absent,
        peaks,
        work.flops,
        work.bytes,
        of_ceiling=of_ceiling,
        tuned=bool(plan.choice and plan.choice.measured),
    )
    return row, samples


def _checked(bench: Bench, workload: Workload) -> tuple[dict[str, Binder], dict[str, str]]:
    baseline = BASELINES[workload.op.name]
    check = Check(workload, bench.device)
    binders = {OURS: on_triton(current_engine(), workload.op)}
    check(binders[OURS])
    binders[STOCK] = functools.partial(baseline.bind, baseline.stock)
    absent = {}
    for name, rival in {
        **baseline.rivals,
        **(baseline.compiled_rivals if bench.compiled_rivals else {}),
    }.items():
        bind = functools.partial(baseline.bind, rival)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA warns once for each backend that it passes over.
                check(bind, values=not check.is_random)
            binders[name] = bind
        except Exception as error:  # Other people's code, and compilers, raise anything.
            absent[name] = why_absent(error)
    return binders, absent


@contextlib.contextmanager
def _fresh_compiler(used: bool) -> Iterator[None]:
    if used:
        torch.compiler.reset()  # It stops compiling a function after its eighth shape.
    # A compiled backward would otherwise overwrite what forward saved, and could run only once.
    with torch._functorch.config.patch(donated_buffer=False):
        yield
