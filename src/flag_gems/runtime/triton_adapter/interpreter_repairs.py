"""Makes Triton's interpreter compute what hardware computes, so that kernels need no special cases."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from flag_gems.runtime.triton_adapter.interpreter_fp8 import hopper_dot

# FP8 conversions as hardware makes them. The interpreter's own lose ties, carries, subnormals and NaN.

_FORMATS = {"fp8e4nv": (3, 7, 0x7E), "fp8e5": (2, 15, 0x7B)}
"""By Triton's name: the bits of the fraction, the exponent's bias, and the code of the largest number."""
_NAN = 0x7F


@functools.cache
def _magnitudes(name: str) -> np.ndarray:
    bits, bias, largest = _FORMATS[name]
    exponent, fraction = np.divmod(np.arange(128), 2**bits)
    values = (fraction / 2**bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[largest + 1] = np.inf
    values[min(largest + 2, _NAN) :] = np.nan  # E4M3 has no code to spare for infinity.
    return values.astype(np.float32)


def decode(codes: np.ndarray, name: str) -> np.ndarray:
    return np.concatenate([_magnitudes(name), -_magnitudes(name)])[codes.view(np.uint8)]


def encode(values: np.ndarray, name: str) -> np.ndarray:
    """To the nearest finite number, and on a tie to the even code."""
    finite = _magnitudes(name)[: _FORMATS[name][2] + 1]
    midpoints, sizes = (finite[:-1] + finite[1:]) / 2, np.abs(values)
    down, up = np.searchsorted(midpoints, sizes, "left"), np.searchsorted(midpoints, sizes, "right")
    codes = np.where(np.isnan(values), _NAN, np.where(down % 2, up, down))
    return (codes + 0x80 * np.signbit(values)).astype(np.uint8)


Patch = tuple[Any, str, Any]
"""An owner, the name of one of its attributes, and the value to give it."""

_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("cbrt", "copysign", "expm1", "fmod", "hypot", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("ceil", "exp", "exp2", "floor", "log", "log2", "rint", "trunc")},
    **{name: getattr(np, name) for name in ("cos", "cosh", "sin", "sinh", "sqrt", "tan", "tanh")},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")
    },
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "nearbyint": np.rint,
    "pow": np.power,
}


class BadIndex(IndexError, RuntimeError):
    """A failed device assertion. PyTorch's CPU kernels raise one of these two or the other, op by op."""


def _widen(value: TensorHandle) -> TensorHandle:
    """The interpreter keeps bf16 as uint16 and would compute on those bits."""
    if value.dtype.scalar.is_fp8():
        return TensorHandle(decode(value.data, value.dtype.scalar.name), tl.float32)
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value: TensorHandle) -> TensorHandle:
    """To bf16, rounding to nearest even where the interpreter truncates."""
    wide = np.asarray(value.data, dtype=np.float32)
    bits = wide.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(wide), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _through_fp32(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def repaired(self: Any, *args: Any) -> TensorHandle:
        if not any(isinstance(arg, TensorHandle) and arg.dtype.scalar == tl.bfloat16 for arg in args):
            return method(self, *args)
        result = method(self, *(_widen(arg) if isinstance(arg, TensorHandle) else arg for arg in args))
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else _narrow(result)

    return repaired


def _in_hoppers_units(a: TensorHandle, b: TensorHandle, acc: TensorHandle, most_terms: int) -> TensorHandle:
    """Each run of `most_terms` is summed there and then added in fp32. With no such limit, all of it is."""
    x, y, total = _widen(a).data, _widen(b).data, acc.data
    least = 1 - _FORMATS[a.dtype.scalar.name][1], 1 - _FORMATS[b.dtype.scalar.name][1]
    if most_terms > x.shape[-1]:
        return TensorHandle(hopper_dot(x, y, total, least), tl.float32)
    for first in range(0, x.shape[-1], run := max(most_terms, 32)):
        part = slice(first, first + run)
        total = total + hopper_dot(x[..., part], y[..., part, :], np.zeros_like(total), least)
    return TensorHandle(total, tl.float32)


class RepairedBuilder(InterpreterBuilder):
    _options: ClassVar[Any]
    _bounds: ClassVar[list[range] | None]
    write_watchers: ClassVar[list[Callable[[int, np.ndarray], None]]] = []
    """Where bounds are checked, each is told a program's index and the addresses that it writes."""

    @classmethod
    def configure(cls, *, asserts: bool, bounds: list[range] | None, is_hopper: bool) -> None:
        # Overflow checks triple the cost of index arithmetic, and hashes wrap on purpose.
        cls._options = dataclasses.replace(
            interpreter.InterpreterOptions(),
            debug=asserts,
            sanitize_overflow=False,
            allowed_dot_input_precisions=("ieee", "tf32", "tf32x3", "hf32"),
            max_num_imprecise_acc_default=2**30 if is_hopper else 0,
        )
        cls._bounds = bounds

    @property
    def options(self) -> Any:
        return self._options

    binary_op = _through_fp32(InterpreterBuilder.binary_op)
    ternary_op = _through_fp32(InterpreterBuilder.ternary_op)
    unary_op = _through_fp32(InterpreterBuilder.unary_op)
    create_fma = _through_fp32(InterpreterBuilder.create_fma)

    def get_bf16(self, value: float) -> TensorHandle:
        return _narrow(self.get_fp32(value))

    def create_splat(self, kind: Any, value: TensorHandle) -> TensorHandle:
        # A comparison's result is labelled with its operands' dtype, and would be spread as one.
        is_truth = value.data.dtype == np.bool_
        return super().create_splat(kind, TensorHandle(value.data, tl.int1) if is_truth else value)

    def cast_impl(self, source: TensorHandle, wanted: Any) -> TensorHandle:
        source = _widen(source)
        return _narrow(source) if wanted.scalar == tl.bfloat16 else super().cast_impl(source, wanted)

    def create_fp_to_fp(self, source: TensorHandle, wanted: Any, rounding: Any) -> TensorHandle:
        if source.dtype.scalar.is_fp8():
            source = _widen(source)
            if not wanted.scalar.is_fp8():
                return self.cast_impl(source, wanted)
        if wanted.scalar.is_fp8() and getattr(rounding, "name", None) != "RTZ":
            return TensorHandle(encode(_widen(source).data, wanted.scalar.name), wanted.scalar)
        return super().create_fp_to_fp(source, wanted, rounding)

    def create_maxnumf(self, a: TensorHandle, b: TensorHandle) -> TensorHandle:
        return self.binary_op(a, b, np.fmax)  # Hardware drops NaN unless asked to keep it.

    def create_minnumf(self, a: TensorHandle, b: TensorHandle) -> TensorHandle:
        return self.binary_op(a, b, np.fmin)

    def create_dot(self, a: Any, b: Any, acc: Any, precision: Any, imprecise_acc: int) -> TensorHandle:
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            a, b = (TensorHandle((x.data.view(np.int32) & ~0x1FFF).view(np.float32), x.dtype) for x in (a, b))
        if (
            a.dtype.scalar.is_fp8()
            and b.dtype.scalar.is_fp8()
            and self._options.max_num_imprecise_acc_default
        ):
            return _in_hoppers_units(a, b, acc, imprecise_acc)
        a, b = _widen(a), _widen(b)
        if acc.dtype.scalar != tl.float32:
            return super().create_dot(a, b, acc, precision, imprecise_acc)
        # BLAS orders each sum by its place in the tile, which no chip does. In fp64 the order does not show.
        sums = np.matmul(a.data, b.data, dtype=np.float64)
        return TensorHandle(sums.astype(np.float32) + acc.data, tl.float32)

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition:
            raise BadIndex(message)

    def create_masked_load(self, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> TensorHandle:
        self._check_bounds(pointers, mask, "reads")
        return super().create_masked_load(pointers, mask, *args, **kwargs)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> None:
        self._check_bounds(pointers, mask, "writes")
        super().create_masked_store(pointers, value, mask, *args, **kwargs)

    def create_atomic_rmw(self, kind: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> TensorHandle:
        self._check_bounds(pointers, mask, "writes")
        return super().create_atomic_rmw(kind, pointers, value, mask, *args)

    def _check_bounds(self, pointers: TensorHandle, mask: Any, verb: str) -> None:
        if self._bounds is None:
            return
        touched = pointers.data[np.broadcast_to(getattr(mask, "data", mask), pointers.data.shape)]
        if touched.size:
            low, high = int(touched.min()), int(touched.max())
            if not any(low in extent and high in extent for extent in self._bounds):
                raise MemoryError(f"program {self.grid_idx[0]} {verb} outside its tensors")
            for watcher in self.write_watchers if verb == "writes" else ():
                watcher(self.grid_idx[0], touched)


def _library_function(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(first: Any, *others: Any) -> Any:
        operands = [first, *(tl.cast(other, first.dtype) for other in others)]
        if any(operand.dtype not in (tl.float32, tl.float64) for operand in operands):
            raise TypeError("libdevice takes only fp32 and fp64")
        result = function(*(operand.handle.data.astype(np.float64) for operand in operands))
        kind = max(operands, key=lambda operand: operand.handle.data.size).type
        return tl.tensor(TensorHandle(result.astype(first.handle.data.dtype), first.dtype), kind)

    return call


def _cached_numpy_dtypes() -> Callable[[Any], Any]:
    """Triton builds its table of dtypes anew for every operation."""
    look_up = interpreter._get_np_dtype
    scalars = functools.cache(look_up)
    return lambda kind: scalars(kind) if type(kind) is tl.dtype else look_up(kind)


def _quiet_extremes() -> Callable[..., Any]:
    """numpy warns of a row that is all NaN, which is ordinary input for a kernel."""
    reduce, quiet = interpreter.ReduceOps.min_max, {np.nanmax: np.fmax.reduce, np.nanmin: np.fmin.reduce}
    return lambda self, values, val_reduce_op, idx_reduce_op=None: reduce(
        self, values, quiet.get(val_reduce_op, val_reduce_op), idx_reduce_op
    )


def _combined(operation: Any, left: np.ndarray, right: np.ndarray, dtype: Any) -> np.ndarray:
    """`combine_fn` on whole arrays. Triton calls it for each element, at 0.1 ms a call."""
    size = left.size
    kind = tl.block_type(dtype, [1 << (size - 1).bit_length()])
    operands = (tl.tensor(TensorHandle(np.resize(x, kind.numel), dtype), kind) for x in (left, right))
    return operation.combine_fn(*operands).handle.data[:size].reshape(left.shape)


def _reduce_by_halves(self: Any, values: Any) -> list[Any]:
    (value,), axis = self.unravel(values, self.axis)
    data = value.handle.data
    while data.shape[axis] > 1:
        pairs = np.moveaxis(data, axis, 0)
        data = np.moveaxis(_combined(self, pairs[::2], pairs[1::2], value.dtype), 0, axis)
    if self.keep_dims and self.axis is None:
        data = data.reshape((1,) * len(values[0].shape))
    return [self.to_tensor(data if self.keep_dims else data.squeeze(axis)[()], value.dtype)]


def _scan_by_doubling(self: Any, values: Any) -> list[Any]:
    (value,) = values
    data, step = np.moveaxis(value.handle.data, self.axis, 0).copy(), 1
    while step < len(data):
        data[step:] = _combined(self, data[:-step], data[step:], value.dtype)
        step *= 2
    return [self.to_tensor(np.ascontiguousarray(np.moveaxis(data, 0, self.axis)), value.dtype)]


def _for_one_value(quick: Callable[..., Any], general: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, values: (quick if len(values) == 1 else general)(self, values)


def repairs() -> list[Patch]:
    reduce, scan = interpreter.ReduceOps, interpreter.ScanOps
    return [
        (reduce, "generic_reduce", _for_one_value(_reduce_by_halves, reduce.generic_reduce)),
        (scan, "generic_scan", _for_one_value(_scan_by_doubling, scan.generic_scan)),
        # numpy 2.4 refuses int() of a one-element array, which is what a run-time loop bound is.
        (tl.tensor, "__index__", lambda value: int(value.handle.data.item())),
        (interpreter.ReduceOps, "min_max", _quiet_extremes()),
        (interpreter, "_get_np_dtype", _cached_numpy_dtypes()),
        *((libdevice, name, _library_function(function)) for name, function in _LIBDEVICE.items()),
    ]
