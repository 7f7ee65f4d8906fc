"""The gate at real models' shapes, and what it is timed beside."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.gate import ops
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
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Llama-3.2-1B's MLP on 16K tokens, and halves of one projection as Phi-3 and Mixtral make them.


def gated(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width = (6, 48) if tiny else (16384, 8192)
    x, half = TensorSpec.dense((tokens, width), dtype), TensorSpec((tokens, width), (2 * width, 1), dtype)
    yield Case("SwiGLU", (x, x, "silu"))
    yield Case("SwiGLU halves", (half, half, "silu"))
    yield Case("GeGLU", (x, x, "gelu"))
    yield Case("GeGLU tanh", (x, x, "gelu_tanh"))


def clamped_gated(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width = (6, 48) if tiny else (16384, 2880)
    x, every_other = (
        TensorSpec.dense((tokens, width), dtype),
        TensorSpec((tokens, width), (2 * width, 2), dtype),
    )
    limit = 1.0 if tiny else 7.0
    yield Case("SwiGLU", (x, x, "silu", 1.0, limit, -limit, limit, 0.0))
    yield Case("gpt-oss", (every_other, every_other, "silu", 1.702, limit, -limit, limit, 1.0))


def _backward(
    forward: Callable[..., Iterator[Case]], dtype: torch.dtype, tiny: bool = False
) -> Iterator[Case]:
    for case in forward(dtype, tiny):
        yield Case(case.label, (TensorSpec.dense(case.args[0].shape, dtype), *case.args))


gated_backward = functools.partial(_backward, gated)
clamped_gated_backward = functools.partial(_backward, clamped_gated)


# The gate is timed beside two PyTorch ops, Liger and Inductor.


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
