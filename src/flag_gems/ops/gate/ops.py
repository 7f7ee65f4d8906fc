"""SwiGLU and GeGLU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gate import kernels, workloads
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import disable_dispatch_modes
from flag_gems.templates.mapping import As, Constant, map_elements
from flag_gems.templates.sizes import ALL_FLOATS, math_dtype

# The gate in PyTorch: the fallback, the source of higher derivatives, and what tests compare with.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def _clamp_passes_gradient_at_bound() -> bool:
    """Older releases of torch do, and newer ones do not."""
    with torch.inference_mode(False), torch.enable_grad(), disable_dispatch_modes():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(x.clamp(max=0).grad_fn(torch.ones_like(x)))  # type: ignore[misc, operator]


PASSES_AT_BOUND = _clamp_passes_gradient_at_bound()


def gated_reference(gate: Tensor, up: Tensor, activation: str, out: Tensor | None = None) -> Tensor:
    product = ACTIVATIONS[activation](gate) * up
    return product if out is None else out.copy_(product)


def gated_backward_reference(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    if activation == "silu":  # ATen's silu_backward has no derivative.
        opened = torch.sigmoid(gate)
        grad_gate = grad * up * opened * (1 + gate * (1 - opened))
    else:
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=approximate)
    return grad_gate, gated_reference(gate, grad, activation)


def clamped_gated_reference(gate: Tensor, up: Tensor, activation: str, *constants: float) -> Tensor:
    slope, gate_max, up_min, up_max, shift = constants
    opened = ACTIVATIONS[activation](gate.clamp(max=gate_max) * slope) / slope
    return opened * (up.clamp(up_min, up_max) + shift)


def clamped_gated_backward_reference(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, *constants: float
) -> tuple[Tensor, Tensor]:
    slope, gate_max, up_min, up_max, shift = constants
    clamped = gate.clamp(max=gate_max) * slope, up.clamp(up_min, up_max) + shift
    grad_gate, grad_up = gated_backward_reference(grad, *clamped, activation)
    below = torch.le if PASSES_AT_BOUND else torch.lt
    up_is_free = below(up, up_max) & below(-up, -up_min)
    return grad_gate.where(below(gate, gate_max), 0), (grad_up / slope).where(up_is_free, 0)


def _save(call: Any, result: Tensor) -> Named:
    return {"gate": call.gate, "up": call.up}


def _gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    gate, up = gated_backward_op(grad, saved.gate, saved.up, saved.activation)
    return {"gate": gate, "up": up}


def _clamped_gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    shaping = saved.slope, saved.gate_max, saved.up_min, saved.up_max, saved.shift
    gate, up = clamped_gated_backward_op(grad, saved.gate, saved.up, saved.activation, *shaping)
    return {"gate": gate, "up": up}


@declare(
    "gated",
    aliases=("silu_and_mul", "gelu_and_mul", "swiglu", "geglu"),
    reference=gated_reference,
    cases=workloads.gated,
    writes=("out",),
    gradient=Gradient(_save, _gradients),
)
def gated_op(
    ctx: Context, gate: TensorSpec, up: TensorSpec, activation: str, out: TensorSpec | None = None
) -> TensorSpec:
    if out is None:
        return _map(ctx, kernels.gated, 1, activation, gate, up)[0]
    require((out.shape, out.dtype) == (gate.shape, gate.dtype), "out has another shape or dtype")
    ctx.require_writable(out, gate, up)
    _map(ctx, kernels.gated, 0, activation, gate, up, overwritten=[out])
    return out


@declare("gated_backward", reference=gated_backward_reference, cases=workloads.gated_backward, custom_op=True)
def gated_backward_op(
    ctx: Context, grad: TensorSpec, gate: TensorSpec, up: TensorSpec, activation: str
) -> tuple[TensorSpec, TensorSpec]:
    return _map(ctx, kernels.gated_backward, 2, activation, grad, gate, up)


def _backward_and_product_reference(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    grads = gated_backward_reference(grad, gate, up, activation)
    grad.copy_(gated_reference(gate, up, activation))
    return grads


@declare(
    "gated_backward_and_product",
    reference=_backward_and_product_reference,
    writes=("grad",),
    cases=workloads.gated_backward,
    custom_op=True,
)
def gated_backward_and_product(
    ctx: Context, grad: TensorSpec, gate: TensorSpec, up: TensorSpec, activation: str
) -> tuple[TensorSpec, TensorSpec]:
    """`grad` becomes the product, for the next layer's weight gradient, which then need not save it."""
    ctx.require_writable(grad, gate, up)
    return _map(ctx, kernels.gated_backward_and_product, 2, activation, grad, gate, up, overwritten=[grad])


@declare(
    "clamped_gated",
    reference=clamped_gated_reference,
    cases=workloads.clamped_gated,
    gradient=Gradient(_save, _clamped_gradients),
)
def clamped_gated_op(
    ctx: Context,
    gate: TensorSpec,
    up: TensorSpec,
    activation: str,
    slope: float,
    gate_max: float,
    up_min: float,
    up_max: float,
    shift: float,
) -> TensorSpec:
    """activation(slope * gate) / slope * (up + shift), of the gate and `up` once they are clamped."""
    numbers = _numbers(gate, slope, gate_max, up_min, up_max, shift)
    return _map(ctx, kernels.clamped_gated, 1, activation, gate, up, numbers=numbers)[0]


@declare(
    "clamped_gated_backward",
    reference=clamped_gated_backward_reference,
    cases=workloads.clamped_gated_backward,
    custom_op=True,
)
def clamped_gated_backward_op(
    ctx: Context,
    grad: TensorSpec,
    gate: TensorSpec,
    up: TensorSpec,
    activation: str,
    slope: float,
    gate_max: float,
    up_min: float,
    up_max: float,
    shift: float,
) -> tuple[TensorSpec, TensorSpec]:
    numbers = [*_numbers(gate, slope, gate_max, up_min, up_max, shift), Constant(PASSES_AT_BOUND)]
    return _map(ctx, kernels.clamped_gated_backward, 2, activation, grad, gate, up, numbers=numbers)


def _numbers(
    x: TensorSpec, slope: float, gate_max: float, up_min: float, up_max: float, shift: float
) -> list[As]:
    require(x.dtype.is_floating_point, f"no kernel for {str(x.dtype).removeprefix('torch.')}")
    require(slope != 0 and up_min <= up_max, "the slope is zero or the range is empty")
    # PyTorch compares in x's dtype, so a value can lie on a bound that only rounds to it.
    bounds = (rounded_to(bound, x.dtype) for bound in (gate_max, up_min, up_max))
    return [As(number, math_dtype(x.dtype)) for number in (slope, 1 / slope, *bounds, shift)]


def rounded_to(number: float, dtype: torch.dtype) -> float:
    if math.isinf(number):
        return number
    mantissa, exponent = math.frexp(number)
    steps = 2 / torch.finfo(dtype).eps
    return math.ldexp(round(mantissa * steps) / steps, exponent)


def _map(
    ctx: Context,
    function: Any,
    results: int,
    activation: str,
    *inputs: TensorSpec,
    numbers: Sequence[Any] = (),
    overwritten: Sequence[TensorSpec] = (),
) -> Any:
    shape, dtype = inputs[0].shape, inputs[0].dtype
    ctx.require_dtypes(ALL_FLOATS, *inputs)
    require(all((x.shape, x.dtype) == (shape, dtype) for x in inputs), "shapes or dtypes differ")
    require(activation in ACTIVATIONS, "no such activation")
    outputs = [ctx.empty(shape, dtype) for _ in range(results)]
    map_elements(
        ctx,
        function,
        [*outputs, *overwritten],
        *(As(x, math_dtype(dtype)) for x in inputs),
        *numbers,
        Constant(activation),
        cost=max(results, 1),
    )
    return tuple(outputs)


def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if gate.shape != up.shape or gate.dtype != up.dtype:
        dtype = torch.result_type(gate, up)
        gate, up = torch.broadcast_tensors(gate.to(dtype), up.to(dtype))
    return gated_op(gate, up, activation)


@gated_op.public
def silu_and_mul(A: Tensor, B: Tensor) -> Tensor:
    """silu(A) * B."""
    return _gated(A, B, "silu")


@gated_op.public
def silu_and_mul_out(A: Tensor, B: Tensor, out: Tensor) -> Tensor:
    """Writes silu(A) * B to `out`, and returns that."""
    if gated_op.attempt_in_place((out,), A, B, "silu", out):
        return out
    if out.shape != (shape := torch.broadcast_shapes(A.shape, B.shape)):
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be {tuple(shape)}")
    return out.copy_(_gated(A, B, "silu"))


@gated_op.public
def gelu_and_mul(x: Tensor, y: Tensor, approximate: str = "none") -> Tensor:
    """gelu(x) * y."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return _gated(x, y, "gelu" if approximate == "none" else "gelu_tanh")
