"""The least work that a call takes, which gives its share of the chip's ceiling."""

import torch

from flag_gems.ops.baselines import BASELINES
from flag_gems.runtime.baseline import Work
from flag_gems.runtime.plan import Plan
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.signature import describe
from flag_gems.runtime.specs import TensorSpec
from flag_gems.toolkit.audit.intent import tensor_arguments


def dtype_of(workload: Workload) -> torch.dtype:
    """Of the first tensor."""
    return _arguments(workload)[0].dtype


def least_work(workload: Workload, plan: Plan) -> Work:
    """Each argument that a kernel takes and each new result move once, unless the baseline knows better."""
    taken = {x.slot for launch in plan.launches for x in tensor_arguments(launch)}
    results = plan.outputs if isinstance(plan.outputs, tuple) else (plan.outputs,)
    read = sum(x.nbytes for x in _arguments(workload) if x.slot in taken)
    written = sum({x.slot: x.nbytes for x in results if x and x.slot >= plan.first_buffer}.values())
    work = Work(plan.flops, read, written, dtype_of(workload))
    return BASELINES[workload.op.name].work(work, *workload.case.args, **workload.case.kwargs)


def _arguments(workload: Workload) -> list[TensorSpec]:
    specs = describe(workload.op, workload.case.args, workload.case.kwargs)[2]
    return [x for x in specs if isinstance(x, TensorSpec)]
