"""Runs an op with an accelerator's dtypes and layouts, which for a few ATen ops are not the CPU's."""

from flag_gems.runtime.context import Conditions
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.signature import call_key
from tests.harness import running_as


def run_as_accelerator(op, *args):
    device = args[0].device
    with running_as():
        executor = current_engine().executor
        plan = make_plan(op, args, {}, Conditions(executor.target(device)))
        return executor.program(plan, device)(call_key(op, args, {})[1])
