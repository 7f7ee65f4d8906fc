"""Products with a named epilogue, and the gated product of two weights."""

import torch

from flag_gems.ops.gate import kernels as gate_kernels
from flag_gems.ops.gemm import finish_kernels, fused_cases, fused_reference
from flag_gems.ops.gemm.config import from_text
from flag_gems.ops.gemm.epilogue_kernels import scale_and_add
from flag_gems.ops.gemm.template import Epilogue, Variation, multiply
from flag_gems.ops.mapping.operands import As, Constant
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.pointwise.activation_kernels import (
    gelu,
    gelu_backward,
    gelu_tanh,
    relu,
    silu,
    silu_backward,
)
from flag_gems.ops.tile.sizes import FLOATS
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import Decline, require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.hooks import bind_hooks

_ACTIVATIONS = {None: finish_kernels.activation, "relu": relu, "gelu": gelu, "silu": silu}
_GATES = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}
_GRADIENTS = {"relu": finish_kernels.relu_backward, "gelu": gelu_backward, "silu": silu_backward}


@declare("gemm", reference=fused_reference.gemm, cases=fused_cases.gemm)
def gemm(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    activation: str | None,
    out_dtype: torch.dtype,
    keep: bool,
    config: str | None,
) -> tuple[TensorSpec, TensorSpec | None]:
    """The result and, with `keep`, a @ b + bias. "swiglu" takes the gate from b's first half of columns."""
    m, n = require_product(ctx, a, b, bias, out_dtype)
    ctx.require_dtypes(FLOATS, residual)
    kept = ctx.empty((m, n), a.dtype) if keep else None
    if activation == "swiglu":
        require(n % 2 == 0, f"swiglu needs an even number of columns, not {n}")
        require(bias is None or bias.shape == (n,), f"with swiglu the bias must have shape ({n},)")
        require(residual is None, "swiglu takes no residual")
        out = ctx.empty((m, n // 2), out_dtype)
        gate_bias, up_bias = (None, None) if bias is None else _halves(bias)
        _multiply_gated(ctx, a, *_halves(b), gate_bias, up_bias, out, "silu", kept, config)
        return out, kept
    require(activation in _ACTIVATIONS, "no such activation")
    _require_addend("the residual", residual, (m, n))
    out = ctx.empty((m, n), out_dtype)
    addend = strided("residual", residual and residual.expand((m, n)), "row", "col")
    variation = Variation(
        name=(activation or "linear") + " kept" * keep,
        hooks={"finish": bind_hooks(finish_kernels.activate, activation=_ACTIVATIONS[activation])},
        values=(kept, kept and n, *addend.values()),
        moves_tile=keep or residual is not None,
        config=from_text(config),
    )
    multiply_matrices(ctx, a, b, bias, out, variation)
    return out, kept


@declare(
    "epilogue_backward", reference=fused_reference.epilogue_backward, cases=fused_cases.epilogue_backward
)
def epilogue_backward(
    ctx: Context, grad: TensorSpec, kept: TensorSpec, activation: str, dtype: torch.dtype
) -> TensorSpec:
    """The gradient of a @ b + bias. For "relu", `kept` is the result."""
    ctx.require_dtypes(FLOATS, grad, kept, dtype)
    whole = (*grad.shape[:-1], 2 * grad.shape[-1]) if activation == "swiglu" else grad.shape
    require(kept.shape == whole, f"a gradient of shape {grad.shape} does not belong to {kept.shape}")
    out = ctx.empty(kept.shape, dtype)
    if activation == "swiglu":
        inputs = [As(x, torch.float32) for x in (grad, *_halves(kept))]
        map_elements(ctx, gate_kernels.gated_backward, _halves(out), *inputs, Constant("silu"))
    else:
        map_elements(ctx, _GRADIENTS[activation], [out], As(grad, torch.float32), As(kept, torch.float32))
    return out


@declare("gated_gemm", reference=fused_reference.gated_gemm, cases=fused_cases.gated_gemm)
def gated_gemm(
    ctx: Context,
    x: TensorSpec,
    gate_weight: TensorSpec,
    up_weight: TensorSpec,
    gate_bias: TensorSpec | None,
    up_bias: TensorSpec | None,
    activation: str,
) -> TensorSpec:
    """activation(linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)."""
    tensors = [each for each in (x, gate_weight, up_weight, gate_bias, up_bias) if each]
    ctx.require_dtypes(FLOATS, *tensors)
    require(all(each.dtype == x.dtype for each in tensors), "dtypes differ")
    require(
        x.ndim and gate_weight.ndim == 2 and x.shape[-1] == gate_weight.shape[1], "shapes do not multiply"
    )
    layouts = {(weight.shape, weight.strides) for weight in (gate_weight, up_weight)}
    require(len(layouts) == 1, "the weights differ in shape or strides")
    n = gate_weight.shape[0]
    require(
        all(bias is None or bias.shape == (n,) for bias in (gate_bias, up_bias)), "a bias has another shape"
    )
    require(activation in _GATES, "no such activation")
    if (a := x.as_matrix(x.ndim - 1)) is None:
        raise Decline("the tokens are not evenly spaced")
    out = ctx.empty((*x.shape[:-1], n), x.dtype)
    gate, up, c = gate_weight.transpose(0, 1), up_weight.transpose(0, 1), out.view((a.shape[0], n), (n, 1))
    _multiply_gated(ctx, a, gate, up, gate_bias, up_bias, c, activation)
    return out


def require_product(
    ctx: Context, a: TensorSpec, b: TensorSpec, bias: TensorSpec | None, out_dtype: torch.dtype
) -> tuple[int, int]:
    """The shape of a @ b."""
    ctx.require_dtypes(FLOATS, a, b, bias, out_dtype)
    require(a.dtype == b.dtype, f"a is {a.dtype} and b is {b.dtype}")
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0], f"{a.shape} and {b.shape} do not multiply")
    shape = a.shape[0], b.shape[1]
    _require_addend("the bias", bias, shape)
    return shape


def multiply_matrices(
    ctx: Context, a: TensorSpec, b: TensorSpec, bias: TensorSpec | None, c: TensorSpec, variation: Variation
) -> None:
    epilogue = Epilogue() if bias is None else Epilogue(scale_and_add, bias.expand((1, *c.shape)))
    multiply(ctx, a.unsqueeze(0), b.unsqueeze(0), c.unsqueeze(0), epilogue, variation)


def _require_addend(name: str, x: TensorSpec | None, shape: tuple[int, int]) -> None:
    if x is not None:
        require(x.broadcasts_to(shape), f"{name} has shape {x.shape}, which does not broadcast to {shape}")


def _halves(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    dim, half = x.ndim - 1, x.shape[-1] // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


def _multiply_gated(
    ctx: Context,
    a: TensorSpec,
    gate: TensorSpec,
    up: TensorSpec,
    gate_bias: TensorSpec | None,
    up_bias: TensorSpec | None,
    c: TensorSpec,
    activation: str,
    kept: TensorSpec | None = None,
    config: str | None = None,
) -> None:
    variation = Variation(
        name=f"gated {activation}",
        hooks={"finish": bind_hooks(finish_kernels.open_gate, activation=_GATES[activation])},
        values=(*strided("kept", kept, "row").values(), *strided("bias", up_bias, "col").values()),
        twin=up.unsqueeze(0),
        moves_tile=kept is not None,
        config=from_text(config),
    )
    multiply_matrices(ctx, a, gate, gate_bias, c, variation)
