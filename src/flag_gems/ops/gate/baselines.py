"""The gate is timed beside two PyTorch ops, Liger and Inductor."""

import functools
from typing import Any

from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.gate import ops
from flag_gems.ops.gate.workloads import clamped_gated, clamped_gated_backward, gated, gated_backward
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
    never,
    plain_baseline,
    rewriting,
)


def _liger(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    from liger_kernel.transformers.functional import liger_geglu, liger_swiglu

    if activation == "gelu":
        raise NotImplementedError("its GeGLU is the tanh form")
    return (liger_swiglu if activation == "silu" else liger_geglu)(gate, up)


def _bind_backward(forward: Implementation, grad: Tensor, gate: Tensor, up: Tensor, *options: Any) -> Call:
    # Liger's backward overwrites both inputs, so each side gets its own.
    return backward_call(lambda *inputs: forward(*inputs, *options), (gate.clone(), up.clone()), (grad,))


_RIVALS = {"Liger": _liger}, {"torch.compile": compiled(ops.gated_reference)}

declare_baseline(OPS["gated"], Baseline(ops.gated_reference, functools.partial(gated, tiny=True), *_RIVALS))
declare_baseline(
    OPS["gated_backward"],
    Baseline(
        ops.gated_reference, functools.partial(gated_backward, tiny=True), *_RIVALS, bind=_bind_backward
    ),
)
declare_baseline(
    OPS["clamped_gated"],
    Baseline(ops.clamped_gated_reference, functools.partial(clamped_gated, tiny=True)),
)
declare_baseline(
    OPS["clamped_gated_backward"],
    Baseline(
        ops.clamped_gated_reference,
        functools.partial(clamped_gated_backward, tiny=True),
        bind=_bind_backward,
    ),
)
declare_baseline(
    OPS["gated_backward_and_product"],
    plain_baseline(OPS["gated_backward_and_product"], times_stock=never, work=rewriting(0)),
)
