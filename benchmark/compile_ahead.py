"""Fills Triton's cache on every core, so that a borrowed device does not wait for one compiler."""

import argparse
from collections.abc import Sequence
from concurrent import futures
from dataclasses import asdict

from flag_gems.backends import Target, named_target
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.triton_adapter.compiler import compiled_form
from flag_gems.toolkit.measure.clocks import local_device, training_dtype
from flag_gems.toolkit.measure.workloads import HEADLINE_OPS, declared_workloads, selected_ops
from flag_gems.toolkit.tune.screening import objection
from flag_gems.toolkit.tune.tasks import Variant, make_tasks, plan_of
from flag_gems.toolkit.tune.workers import Workers, usual_jobs

Job = tuple[Workload, Variant]


def workloads_of(work: str, target: Target) -> list[Workload]:
    ops = selected_ops(HEADLINE_OPS if work == "headline" else None)
    declared = declared_workloads(ops, [training_dtype(target)], "full")
    return [workload for workload in declared if workload.case.dtypes <= target.dtypes]


def jobs_of(work: str, target: Target) -> tuple[list[Job], int]:
    """The calls that each need a kernel which none before them has, and how many kernels that makes."""
    workloads = workloads_of(work, target)
    if work == "tune":
        jobs = [(task.workload, x) for task in make_tasks(workloads, target)[0] for x in task.variants]
    else:
        jobs = [(workload, {}) for workload in workloads]
    needed, kernels = [], set()
    for workload, variant in jobs:
        if new := set(map(compiled_form, plan_of(workload, target, variant).launches)) - kernels:
            kernels |= new
            needed.append((workload, variant))
    return needed, len(kernels)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.compile_ahead", description=__doc__)
    parser.add_argument("work", choices=("headline", "benchmark", "tune"))
    parser.add_argument("--count", metavar="TARGET", help="only count the kernels, for a chip such as sm_90")
    arguments = parser.parse_args(argv)
    target = (
        named_target(arguments.count) if arguments.count else current_engine().executor.target(local_device())
    )
    jobs, kernels = jobs_of(arguments.work, target)
    print(f"{arguments.work}: {kernels} kernels on {target.name}", flush=True)
    if target.compiler and not arguments.count:
        workers = Workers(usual_jobs())
        try:
            futures.wait(
                [workers.submit(objection, x.op.name, x.case, x.tf32, _tuned(x, v), target) for x, v in jobs]
            )
        finally:
            workers.close()


def _tuned(workload: Workload, variant: Variant) -> Variant:
    """A benchmark runs the tables' tiles."""
    if variant:
        return variant
    plan = current_engine().plan(workload.op, workload.case.args, workload.case.kwargs, local_device(), False)
    choice = getattr(plan, "choice", None)
    return asdict(choice.variant) if choice and choice.measured else {}


if __name__ == "__main__":
    main()
