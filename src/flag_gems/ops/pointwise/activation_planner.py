"""The activations whose arguments choose a function or need a check."""

from dataclasses import replace
from typing import Any

from flag_gems.ops.mapping.operands import Constant
from flag_gems.ops.pointwise import activation_kernels as kernels
from flag_gems.ops.pointwise import cases
from flag_gems.ops.pointwise.declaration import gradient_forms, light_op, three_forms
from flag_gems.ops.pointwise.promotion import FLOAT, SAME_FLOAT
from flag_gems.ops.pointwise.template import apply
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.scalars import Scalar, within
from flag_gems.runtime.specs import TensorSpec

Out = TensorSpec | None


def _by_approximation(approximate: str, exact: Any, fitted: Any) -> Any:
    require(approximate in ("none", "tanh"), "no such approximation")
    return exact if approximate == "none" else fitted


@light_op("gelu", three_forms("gelu"), cases.each(cases.of(1), cases.of(1, approximate="tanh")))
def gelu(ctx: Context, x: TensorSpec, *, approximate: str = "none", out: Out = None) -> TensorSpec:
    return apply(
        ctx, _by_approximation(approximate, kernels.gelu, kernels.gelu_tanh), SAME_FLOAT, (x,), out=out
    )


@light_op(
    "gelu_backward", gradient_forms("gelu_backward"), cases.each(cases.of(2), cases.of(2, approximate="tanh"))
)
def gelu_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, *, approximate: str = "none", out: Out = None
) -> TensorSpec:
    function = _by_approximation(approximate, kernels.gelu_backward, kernels.gelu_tanh_backward)
    return apply(ctx, function, FLOAT, (grad, x), out=out)


@light_op("leaky_relu_backward", gradient_forms("leaky_relu_backward"), cases.of(2, 0.01, False), ("slope",))
def leaky_relu_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, slope: Scalar, is_result: bool, *, out: Out = None
) -> TensorSpec:
    require(not is_result or within(slope, 0), "with a negative slope the result does not give the gradient")
    return apply(ctx, kernels.leaky_relu_backward, replace(FLOAT, swapped=True), (grad, x), [slope], out=out)


@light_op(
    "elu_backward", gradient_forms("elu_backward"), cases.elu_backward, ("alpha", "scale", "input_scale")
)
def elu_backward(
    ctx: Context,
    grad: TensorSpec,
    alpha: Scalar,
    scale: Scalar,
    input_scale: Scalar,
    is_result: bool,
    x: TensorSpec,
    *,
    out: Out = None,
) -> TensorSpec:
    require(not is_result or within(alpha, 0), "with a negative alpha the result does not give the gradient")
    parameters = [alpha, scale, input_scale, Constant(is_result)]
    return apply(ctx, kernels.elu_backward, FLOAT, (grad, x), parameters, out=out)
