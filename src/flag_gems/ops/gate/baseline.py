"""The gate is timed beside two PyTorch ops, Liger and Inductor."""

import functools
from typing import Any

from torch import Tensor

from flag_gems.ops.gate import cases, planner, reference
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
)


def _liger(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    from liger_kernel.transformers.functional import liger_geglu, liger_swiglu

    if activation == "gelu":
        raise NotImplementedError("its GeGLU is the tanh form")
    return (liger_swiglu if activation == "silu" else liger_geglu)(gate, up)


def _bind_backward(forward: Implementation, grad: Tensor, gate: Tensor, up: Tensor, *options: Any) -> Call:
    # Liger's backward overwrites both inputs, so each side gets its own.
    return backward_call(lambda *inputs: forward(*inputs, *options), (gate.clone(), up.clone()), (grad,))


_RIVALS = {"Liger": _liger}, {"torch.compile": compiled(reference.gated)}

declare_baseline(
    planner.gated, Baseline(reference.gated, functools.partial(cases.gated, tiny=True), *_RIVALS)
)
declare_baseline(
    planner.gated_backward,
    Baseline(
        reference.gated, functools.partial(cases.gated_backward, tiny=True), *_RIVALS, bind=_bind_backward
    ),
)
declare_baseline(
    planner.clamped_gated,
    Baseline(reference.clamped_gated, functools.partial(cases.clamped_gated, tiny=True)),
)
declare_baseline(
    planner.clamped_gated_backward,
    Baseline(
        reference.clamped_gated,
        functools.partial(cases.clamped_gated_backward, tiny=True),
        bind=_bind_backward,
    ),
)
