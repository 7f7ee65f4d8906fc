"""Finds out whether a way of launching that relies on stock Triton's conventions works on a fork."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.runtime.context import Conditions, Context
from flag_gems.runtime.launch_check_kernels import echo_arguments
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.program import Action
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter.compiler import compile_launch, load

Launcher = Callable[[Launch, Any, torch.device], Action]
"""From a launch, its compiled kernel and its device."""


def launcher_works(launcher: Launcher, device: torch.device, target: Target) -> bool:
    """Launches a kernel that has one argument of every kind, and reads back what arrived."""
    ctx = Context(Conditions(target), first_buffer=2)
    ctx.launch(
        echo_arguments,
        2,
        absent=None,
        one=1,
        CONSTANT=3,
        out=TensorSpec((8,), (1,), torch.float32, slot=0, offset=4),
        number=7,
        scalar=ScalarSpec(1, float),
    )
    (launch,) = (step for step in ctx.steps if isinstance(step, Launch))
    try:
        out = torch.zeros(12, dtype=torch.float32, device="cpu").to(device)
        compiled = compile_launch(launch)
        load(compiled)
        launcher(launch, compiled, device)([out, 0.25])
        return out.tolist() == [0] * 4 + [1, 3, 7, 0.25] * 2
    except Exception:
        logging.getLogger("flag_gems").debug("direct launch failed; using Triton's own", exc_info=True)
        return False
