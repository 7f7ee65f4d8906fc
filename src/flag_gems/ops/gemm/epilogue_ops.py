"""Matmuls with an epilogue: one of ours by name, a gate, or the caller's own."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime import KernelInterface

from flag_gems.ops.gate import kernels as gate_kernels
from flag_gems.ops.gate import ops
from flag_gems.ops.gemm import epilogue_kernels as kernels
from flag_gems.ops.gemm import workloads
from flag_gems.ops.gemm.ops import mm
from flag_gems.ops.linear.dense import Dense
from flag_gems.ops.linear.formats import as_rows, layer_gradients
from flag_gems.ops.pointwise.kernels import gelu, gelu_backward, gelu_tanh, relu, silu, silu_backward
from flag_gems.runtime import calls
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import Decline, require
from flag_gems.runtime.registry import Op, Provider
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import autocast, is_traced, needs_grad, obstacle
from flag_gems.runtime.triton_adapter.source import bind_hooks, kernel_from_source
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import HOOK_ARGUMENTS, Epilogue, Variation, multiply
from flag_gems.templates.mapping import As, Constant, map_elements
from flag_gems.templates.sizes import FLOATS

# `gemm(config=...)`. It travels as text, which a cache key, a schema and a shapes file can all hold.

_SIDES = (16, 32, 64, 128, 256, 512)
_ACCEPTED: dict[str, Any] = {
    "block_m": _SIDES,
    "block_n": _SIDES,
    "block_k": _SIDES,
    "stages": range(1, 9),
    "warps": (1, 2, 4, 8, 16),
    "splits": range(1, 65),
    "group": range(1, 65),
    "tma": (False, True),
    "persistent": (False, True),
    "halve_store": (False, True),
}


def as_text(config: Mapping[str, int] | None) -> str | None:
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict such as {{'block_m': 64}}; found {type(config).__name__}")
    for name, value in config.items():
        if name not in _ACCEPTED:
            raise ValueError(f"config has no field {name!r}; the fields are {', '.join(_ACCEPTED)}")
        if not isinstance(value, int) or value not in _ACCEPTED[name]:
            accepted = _ACCEPTED[name]
            choices = f"from 1 to {accepted[-1]}" if isinstance(accepted, range) else f"one of {accepted}"
            raise ValueError(f"config[{name!r}] is {value!r}; it must be {choices}")
    return " ".join([f"{name}={int(value)}" for name, value in config.items()]) or None


def from_text(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    return {name: int(value) for name, value in (field.split("=") for field in text.split())}


# Matmuls with a named epilogue, in PyTorch.


def gemm_reference(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
    keep: bool,
    config: str | None,
) -> tuple[Tensor, Tensor | None]:
    wide = torch.promote_types(a.dtype, out_dtype)
    sums = a.to(wide) @ b.to(wide) if bias is None else torch.addmm(bias.to(wide), a.to(wide), b.to(wide))
    if activation == "swiglu":
        half = sums.shape[1] // 2
        out = F.silu(sums[:, :half]) * sums[:, half:]
    else:
        out = getattr(F, activation)(sums) if activation else sums
    out = out if residual is None else out + residual
    return out.to(out_dtype), sums.to(a.dtype) if keep else None


def epilogue_backward_reference(grad: Tensor, kept: Tensor, activation: str, dtype: torch.dtype) -> Tensor:
    if activation == "relu":
        return torch.where(kept <= 0, 0, grad).to(dtype)
    kept = kept.to(grad.dtype)
    if activation == "swiglu":
        half = grad.shape[1]
        return torch.cat(ops.gated_backward_reference(grad, kept[:, :half], kept[:, half:], "silu"), 1).to(
            dtype
        )
    return ops.gated_backward_reference(grad, kept, torch.ones_like(kept), activation)[0].to(dtype)


def gated_gemm_reference(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
) -> Tensor:
    return ops.gated_reference(
        F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias), activation
    )


# Matmuls with a named epilogue, and the gated matmul of two weights.

_ACTIVATIONS = {"relu": relu, "gelu": gelu, "silu": silu}
_GATES = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}
_GRADIENTS = {"gelu": gelu_backward, "silu": silu_backward}


class _OwnMatmuls(Dense):
    """b, as a layer's transposed weight, whose gradients run on our kernels whatever is enabled."""

    def matmul(self, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
        return mm(a, b) if total is None else total.add_(mm(a, b))

    def grad_weight(self, grad: Tensor, prepared: Tensor, weight: Tensor) -> Tensor:
        """In the weight's layout, which spares autograd a copy."""
        if weight.stride(1) == 1:
            return super().grad_weight(grad, prepared, weight)
        return super().grad_weight(prepared, grad, weight).mT


_OWN_MATMULS = _OwnMatmuls()


def _save(call: Any, out: Tensor, kept: Tensor | None) -> Named:
    return {"a": call.a, "b": call.b, "kept": out if call.activation == "relu" else kept}


def _gradients(saved: Any, needs: Any, grad: Tensor | None, grad_kept: Tensor | None) -> Named:
    """`grad_kept` arises only in a second derivative. Autograd sums what was broadcast."""
    a, b = saved.a, saved.b
    sums: Any = grad_kept
    if grad is not None:
        activation = saved.activation
        own = epilogue_backward_op(grad, saved.kept, activation, a.dtype) if activation else grad.to(a.dtype)
        sums = own if sums is None else sums + own
    of_a, of_weight, _ = layer_gradients(_OWN_MATMULS, sums, a, b.mT, (needs.a, needs.b, False))
    grads = {"bias": sums if needs.bias else None, "residual": grad if needs.residual else None}
    return grads | {"a": of_a, "b": None if of_weight is None else of_weight.mT}


@declare(
    "gemm",
    reference=gemm_reference,
    cases=workloads.gemm,
    gradient=Gradient(_save, _gradients),
    falls_back=False,
)
def gemm_op(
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
    m, n = require_matmul(ctx, a, b, bias, out_dtype)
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
    require(activation in (None, *_ACTIVATIONS), "no such activation")
    _require_addend("the residual", residual, (m, n))
    out = ctx.empty((m, n), out_dtype)
    addend = strided("residual", residual and residual.expand((m, n)), "row", "col")
    function = _ACTIVATIONS[activation] if activation else kernels.activation
    if activation == "gelu" and out_dtype.itemsize == 2:
        function = kernels.gelu_for_halves
    variation = Variation(
        name=(activation or "linear") + " kept" * keep,
        hooks={"finish": bind_hooks(kernels.activate, activation=function)},
        values=(kept, kept and n, *addend.values()),
        moves_tile=keep or residual is not None,
        moves_fp32=residual is not None and residual.dtype == torch.float32,
        config=from_text(config),
    )
    multiply_matrices(ctx, a, b, bias, out, variation)
    return out, kept


@declare(
    "epilogue_backward",
    reference=epilogue_backward_reference,
    cases=workloads.epilogue_backward,
    custom_op=True,
)
def epilogue_backward_op(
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
        function = kernels.relu_backward if activation == "relu" else _GRADIENTS[activation]
        map_elements(ctx, function, [out], As(grad, torch.float32), As(kept, torch.float32))
    return out


@declare("gated_gemm", reference=gated_gemm_reference, cases=workloads.gated_gemm)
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


def require_matmul(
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
    epilogue = (
        Epilogue() if bias is None else Epilogue(gemm_kernels.scale_and_add, bias.expand((1, *c.shape)))
    )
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
        hooks={"finish": bind_hooks(kernels.open_gate, activation=_GATES[activation])},
        values=(*strided("kept", kept, "row").values(), *strided("bias", up_bias, "col").values()),
        up=up.unsqueeze(0),
        moves_tile=kept is not None,
        config=from_text(config),
    )
    multiply_matrices(ctx, a, gate, gate_bias, c, variation)


# Makes an op of the GEMM template and a user's epilogue.

# Indices wrap round where a tile overhangs, so that an epilogue's loads need no mask. Clamping them would do
# too, but Triton would no longer see that they are contiguous.
_FINISH = """\
def finish_with_function(acc, _up, row, col, m, n, {slots}, INDEX: tl.constexpr):
    rows = ((row + tl.arange(0, acc.shape[0])) % m).to(INDEX)[:, None]
    cols = ((col + tl.arange(0, acc.shape[1])) % n).to(INDEX)[None, :]
    tile = function(acc, rows, cols, {passed})
    tl.static_assert(tile.numel == acc.numel, "an epilogue must return a tile of acc's shape")
    tl.static_assert(tile.shape[0] == acc.shape[0], "an epilogue must return a tile of acc's shape")
    return tile
"""
_FIRST_VALUE = 5

_ops: dict[Any, Op] = {}


def custom_gemm(function: Any, values: tuple[Any, ...]) -> Op:
    """Takes (a, b, bias, out_dtype, config, *values), and is counted as `gemm`.

    Floats are read at each call. Integers are part of the plan, so that Triton sees what divides a stride.
    """
    floats = tuple(isinstance(value, float) for value in values)
    if (key := (function.fn, floats)) not in _ops:
        _ops[key] = _declared(function, floats)
    return _ops[key]


def _declared(function: Any, floats: tuple[bool, ...]) -> Op:
    source = _FINISH.format(slots=", ".join(HOOK_ARGUMENTS), passed=", ".join(HOOK_ARGUMENTS[: len(floats)]))
    finish = kernel_from_source(source, function=function)

    def plan(
        ctx: Context,
        a: TensorSpec,
        b: TensorSpec,
        bias: TensorSpec | None,
        out_dtype: torch.dtype,
        config: str | None,
        *values: Any,
    ) -> TensorSpec:
        out = ctx.empty(require_matmul(ctx, a, b, bias, out_dtype), out_dtype)
        whole = [value for value in values if isinstance(value, TensorSpec) and value.numel >= out.numel]
        variation = Variation(
            name="custom",
            hooks={"finish": finish},
            values=values,
            moves_tile=bool(whole),
            moves_fp32=any(tensor.dtype.itemsize >= 4 for tensor in whole),
            config=from_text(config) or {},  # A tuning table cannot name a function.
        )
        multiply_matrices(ctx, a, b, bias, out, variation)
        return out

    scalars = frozenset(_FIRST_VALUE + place for place, is_float in enumerate(floats) if is_float)
    return replace(gemm_op, providers=[Provider("flag_gems", plan)], runtime_scalars=scalars)


# A matmul with an epilogue: one of ours by name, or the caller's own.

_NAMES = ("relu", "gelu", "silu", "swiglu", "residual")


@gemm_op.public
def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: torch.dtype | None = None,
    config: Mapping[str, int] | None = None,
) -> Tensor:
    """epilogue(a @ b + bias), for a of (..., k) and b of (k, n). See docs/programmable.md#gemm."""
    if not a.ndim or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"a must be (..., k) and b (k, n); found {tuple(a.shape)} and {tuple(b.shape)}")
    if not isinstance(epilogue_args, tuple | list):
        raise TypeError(f"epilogue_args must be a tuple; found {type(epilogue_args).__name__}")
    a, b, bias = autocast(a, b, bias)
    shape = (*a.shape[:-1], b.shape[1])
    operands = (as_rows(a), b, _as_addend("the bias", bias, shape))
    if epilogue is None or isinstance(epilogue, str):
        out = _named(operands, shape, epilogue, epilogue_args, out_dtype or a.dtype, as_text(config))
    else:
        out = _custom(epilogue, (*operands, out_dtype or a.dtype, as_text(config)), tuple(epilogue_args))
    return out if a.ndim == 2 else out.view(*a.shape[:-1], out.shape[1])


def _as_addend(name: str, x: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    if x is None or x.ndim < 2:
        return x
    if x.ndim > len(shape) or any(
        own not in (1, size) for own, size in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to {tuple(shape)}")
    return as_rows(x.expand(shape))


def _named(
    operands: tuple[Any, ...],
    shape: Sequence[int],
    name: str | None,
    values: Sequence[Any],
    out_dtype: torch.dtype,
    config: str | None,
) -> Tensor:
    if name is not None and name not in _NAMES:
        raise ValueError(f"epilogue is {name!r}; it must be a @triton.jit function or one of {_NAMES}")
    residual = None
    if name == "residual":
        if len(values) != 1 or not isinstance(values[0], Tensor):
            raise ValueError("the epilogue 'residual' needs epilogue_args=(residual,), one tensor")
        name, residual = None, _as_addend("the residual", values[0], shape)
    elif values:
        raise ValueError(f"the epilogue {name!r} takes no epilogue_args")
    keep = name not in (None, "relu") and needs_grad(operands)
    return gemm_op(*operands, residual, name, out_dtype, keep, config)[0]


def _custom(function: Any, args: tuple[Any, ...], values: tuple[Any, ...]) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_custom)(function, args, values)
    name = _checked_name(function, values)
    args += values
    if needs_grad(args):
        raise RuntimeError(
            f"the epilogue {name} has no gradient, and an input requires one. "
            "Use torch.no_grad(), detach the inputs, or take a named epilogue."
        )
    if reason := obstacle(args) or ("it is being traced" if is_traced(args[0]) else None):
        raise RuntimeError(f"the epilogue {name} cannot run here: {reason}")
    with calls.blaming(f"the epilogue {name} did not compile or run"):
        program, slots = calls.prepare_or_raise(custom_gemm(function, values), args)
        return program(slots)


def _checked_name(function: Any, values: tuple[Any, ...]) -> str:
    if not isinstance(function, KernelInterface):
        raise TypeError(f"epilogue must be a @triton.jit function or one of {_NAMES}; found {function!r}")
    name = function.fn.__name__
    if len(values) > len(HOOK_ARGUMENTS):
        raise ValueError(f"epilogue_args has {len(values)} items; the most is {len(HOOK_ARGUMENTS)}")
    for value in values:
        if not (value is None or isinstance(value, Tensor | int | float)):
            raise TypeError(f"epilogue_args holds tensors, numbers and None; found {value!r}")
    parameters = function.fn.__code__.co_argcount
    if not parameters - len(function.fn.__defaults__ or ()) <= 3 + len(values) <= parameters:
        raise TypeError(
            f"the epilogue {name}{inspect.signature(function.fn)} cannot take acc, rows, cols "
            f"and {len(values)} epilogue_args"
        )
    return name
