"""The canonical form of a captured graph: what each node computes, however it was spelled.

The graph is not changed. A node's `Term` is one of these, or else has the op "other".

    add, sub, mul, div (a, b)     neg, square, cube, sqrt, rsqrt (x)
    sigmoid, tanh, erf, cos, sin, silu, gelu, gelu_tanh (x)
    widen, round (x)              a cast between floats that is exact, or is not
    clamp (x, low, high)          where (condition, a, b), of which masked_fill is one
    mean, variance, softmax, max (x)     along the last dimension, which they keep
    part (x, start, stop, step)   cat (*xs), weave (a, b)     along the last dimension; weave alternates
    transpose (x)                 of the last two dimensions
    matmul (a, b), addmm (bias, a, b), linear (x, weight, bias), sdpa (...), rms_norm (...), layer_norm (...)
    quantized_linear (x, weight, bias, what makes its format, *that function's arguments)
    reshape, expand, clone, complex, real (x)     bits (x), a view as another dtype

A cast to the same dtype, `contiguous` and dropout that drops nothing are their input.
"""

import inspect
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true


@dataclass(frozen=True, eq=False)
class Term:
    __match_args__ = ("op", "args")

    op: str
    args: tuple[Any, ...]
    node: fx.Node
    value: Tensor
    """A fake tensor, with the shape, strides and dtype."""
    key: object
    """Equal for terms that compute the same."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def width(self) -> int | None:
        """The last size, if it is the same in every call."""
        return fixed(self.shape[-1]) if self.ndim else None


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: fx.Node) -> str:
    """Of a method, an operator or a function of torch's. Any other function's name has its module in it."""
    if node.op == "call_method":
        return str(node.target).strip("_") if str(node.target).startswith("__") else str(node.target)
    if node.op != "call_function":
        return node.op
    home, name = getattr(node.target, "__module__", None) or "torch", getattr(node.target, "__name__", "")
    if home == "torch._ops.aten":
        return name.partition(".")[0]
    # A patch may copy a function's names, but not its globals.
    home = node.target.__globals__["__name__"] if inspect.isfunction(node.target) else home
    return name if home in _HOMES else f"{home}.{name}"


_HOMES = (
    "torch",
    "torch._C",
    "torch._C._nn",
    "torch.nn.functional",
    "torch.functional",
    "torch._tensor",
    "_operator",
)


def path_of(node: fx.Node) -> str:
    """From the captured module to the one whose code made the call."""
    sources = (re.findall(r"\w+", source) for source, _ in node.meta.get("nn_module_stack", {}).values())
    own = [names[2:] for names in sources if names[:2] == ["L", "module"]]
    return ".".join(name for name in own[-1] if name != "_modules") if own else ""


def fixed(number: Any) -> Any:
    """None for one that may change from call to call. Asking adds no guard."""
    if isinstance(number, torch.SymInt):
        return int(number.node.expr) if number.node.expr.is_number else None
    return number if isinstance(number, int | float) else None


def same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


def is_number(x: Any) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool)


def is_close(x: Any, wanted: float) -> bool:
    """To the digits that fp32 has."""
    return is_number(x) and math.isclose(x, wanted, rel_tol=2e-7)


def narrowest(x: Any) -> Any:
    """The same values before any exact cast."""
    return narrowest(x.args[0]) if isinstance(x, Term) and x.op == "widen" else x


def either_way(x: Any, op: str) -> Iterator[tuple[Any, Any]]:
    """The operands of a commutative op, in both orders."""
    if isinstance(x, Term) and x.op == op:
        yield from (x.args, x.args[::-1])


def factorings(x: Any, depth: int = 4) -> Iterator[tuple[float, list[Any]]]:
    """Each way to read a product as a number and other factors, before exact casts. The finest is last."""
    x = narrowest(x)
    yield (x, []) if is_number(x) else (1, [x])
    match x if depth else None:
        case Term("mul", (a, b)):
            pairs = itertools.product(factorings(a, depth - 1), factorings(b, depth - 1))
            yield from ((first * second, of_a + of_b) for (first, of_a), (second, of_b) in pairs)
        case Term("div", (a, b)) if is_number(b) and b:
            yield from ((number / b, others) for number, others in factorings(a, depth - 1))
        case Term("div", (a, b)) if isinstance(root := narrowest(b), Term) and root.op == "sqrt":
            inverse = Term("rsqrt", root.args, root.node, root.value, ("over", root.key))
            yield from ((number, [*others, inverse]) for number, others in factorings(a, depth - 1))


def factors(x: Any) -> tuple[float, list[Any]]:
    return list(factorings(x))[-1]


def scaled(x: Any) -> tuple[float, Any]:
    """As a number times the rest, which is not taken apart."""
    match x := narrowest(x):
        case Term("mul", (a, b)) if is_number(b):
            number, rest = scaled(a)
            return number * b, rest
        case Term("mul", (b, a)) if is_number(b):
            number, rest = scaled(a)
            return number * b, rest
        case Term("div", (a, b)) if is_number(b) and b:
            number, rest = scaled(a)
            return number / b, rest
        case Term("neg", (a,)):
            number, rest = scaled(a)
            return -number, rest
    return 1, x


def plus_number(x: Any) -> tuple[Any, float]:
    """As a term plus a number."""
    for term, number in either_way(x := narrowest(x), "add"):
        if is_number(number):
            return narrowest(term), number
    return x, 0
