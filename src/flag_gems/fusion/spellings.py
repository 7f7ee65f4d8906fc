"""Reads a captured graph into its canonical form. Each rule takes a call's result and then its arguments."""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion.effects import is_switch, results_of, storage_of, written_by
from flag_gems.fusion.opaque import nodes as opaque
from flag_gems.fusion.terms import Term, fixed, is_number, name_of, narrowest, same_shape, value_of
from flag_gems.ops.quantized.linear_ops import Fp8, Int8, fp8_linear, int8_linear

Rule = Callable[..., Any]
"""Gives an op and its operands, or a term that the call merely passes on, or None."""

_RULES: dict[str, Rule] = {}
_POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt"}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def read(graph: fx.Graph) -> dict[fx.Node, Term]:
    """The term of each node that gives a tensor."""
    terms: dict[fx.Node, Any] = {}
    keys: dict[object, int] = {}
    writes: collections.Counter[int | None] = collections.Counter()
    switches = 0
    # A value that is overwritten, or whose gradient the script can ask for, has no twin.
    written = set().union(*map(written_by, graph.nodes))
    watched = {id(x) for x in results_of(graph) if isinstance(x, Tensor) and x.requires_grad}

    def operand(node: fx.Node) -> Any:
        number = fixed(value_of(node))
        return terms.get(node, node) if number is None else number

    for node in graph.nodes:
        value, found = value_of(node), None
        writes.update(written_by(node))
        switches += is_switch(node)
        if opaque.is_linear(node):
            child = node.meta["opaque"].child
            x = operand(node.all_input_nodes[0])
            found = "quantized_linear", x, None, None, opaque.frozen_format, child.format, child.path
        elif rule := _RULES.get(name_of(node)):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
            found = rule(value, *args, **kwargs) if _takes(rule, value, *args, **kwargs) else None
        if isinstance(found, Term | list):
            terms[node] = found
        elif isinstance(value, Tensor):
            op, *operands = found or ("other",)
            seen = [writes[storage_of(x.value)] for x in operands if isinstance(x, Term)]
            computed = (op, *operands, *seen, switches, value.dtype, str(value.shape))
            is_unique = not found or id(value) in watched or storage_of(value) in written
            key = keys.setdefault(node if is_unique else computed, len(keys))
            terms[node] = Term(op, tuple(operands), node, value, key)
    return {node: term for node, term in terms.items() if isinstance(term, Term)}


_signature = functools.cache(inspect.signature)


def _takes(rule: Rule, /, *args: Any, **kwargs: Any) -> bool:
    """Whether the call is a form that the rule knows, by its parameters and their annotations."""
    try:
        arguments = _signature(rule).bind(*args, **kwargs).arguments
    except TypeError:
        return False
    kinds = ((x, rule.__annotations__.get(name)) for name, x in arguments.items())
    return all(isinstance(x, kind) for x, kind in kinds if kind in (Term, Tensor, int, str))


def _spelled(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _is_last(x: Term, dim: Any) -> bool:
    return dim in (-1, x.ndim - 1, (-1,), [-1], (x.ndim - 1,), [x.ndim - 1])


def _is_width(x: Term, shape: Any) -> bool:
    return isinstance(shape, tuple | list) and list(shape) == [x.width]


def _are_terms(values: Any) -> bool:
    return isinstance(values, tuple | list) and all(isinstance(x, Term) for x in values)


for _name in ("neg", "square", "sqrt", "rsqrt", "sigmoid", "tanh", "erf", "cos", "sin"):
    _RULES[_name] = lambda out, x, *, _op=_name: (_op, x)
_RULES["add"] = lambda out, a, b: ("add", a, b)
_RULES["sub"] = _RULES["subtract"] = lambda out, a, b: ("sub", a, b)
_RULES["silu"] = lambda out, x, inplace=False: None if inplace else ("silu", x)
_RULES["gelu"] = lambda out, x, approximate="none": ("gelu" if approximate == "none" else "gelu_tanh", x)
_RULES["pow"] = lambda out, x, exponent: (op := _POWERS.get(exponent)) and (op, x)
_RULES["reciprocal"] = lambda out, x: _divide(out, 1, x)
_RULES["clamp"] = _RULES["clip"] = lambda out, x, min=None, max=None: ("clamp", x, min, max)
_RULES["clamp_max"] = lambda out, x, max: ("clamp", x, None, max)
_RULES["masked_fill"] = lambda out, x, mask, value: ("where", mask, value, x)
_RULES["matmul"] = _RULES["bmm"] = lambda out, a, b: ("matmul", a, b)
_RULES["linear"] = lambda out, input, weight, bias=None: ("linear", input, weight, bias)
_RULES["view_as_complex"] = lambda out, x: ("complex", x)
_RULES["complex"] = lambda out, real, imag: ("complex", real, imag)
_RULES["addmm"] = lambda out, bias, a, b: ("addmm", bias, a, b)
_RULES["t"] = _RULES["numpy_T"] = lambda out, x: _attribute(out, x, "T")
_RULES["mT"] = lambda out, x: ("transpose", x)
_RULES["view_as_real"] = lambda out, x: ("real", x)
_RULES["expand"] = _RULES["expand_as"] = lambda out, x, *sizes: ("expand", x)
_RULES["clone"] = lambda out, x: ("clone", x)
_RULES["contiguous"] = lambda out, x: x


@_spelled(f"{fp8_linear.__module__}.fp8_linear")
def _fp8_linear(
    out: Tensor, x: Term, weight: Term, bias: Any = None, scaling: str = "row", use_fast_accum: bool = False
) -> Any:
    return "quantized_linear", x, weight, bias, Fp8, scaling, use_fast_accum


@_spelled(f"{int8_linear.__module__}.int8_linear")
def _int8_linear(out: Tensor, x: Term, weight: Term, scale: Term, bias: Any = None) -> Any:
    is_bits = scale.op == "bits" and scale.dtype == torch.float32
    return "quantized_linear", x, weight, bias, *((Int8.from_bits, *scale.args) if is_bits else (Int8, scale))


@_spelled("mul", "multiply")
def _multiply(out: Tensor, a: Any, b: Any) -> Any:
    return ("square", a) if isinstance(a, Term) and narrowest(a) == narrowest(b) else ("mul", a, b)


@_spelled("truediv", "div", "divide", "true_divide")
def _divide(out: Tensor, a: Any, b: Any) -> Any:
    match a, b:
        case 1, Term("sqrt", (x,)):
            return "rsqrt", x
        case Term("sum", (x,)), int() | float() if b == x.width:
            return "mean", x
    return "div", a, b


@_spelled("to", "type", "type_as", "float", "double", "half", "bfloat16")
def _cast(out: Any, x: Term, *args: Any, **kwargs: Any) -> Any:
    if (
        not isinstance(out, Tensor)
        or out.device != x.value.device
        or kwargs.keys() & {"copy", "memory_format"}
    ):
        return None
    if out.dtype == x.dtype:
        return x
    if out.dtype in _FLOATS and x.dtype in _FLOATS:
        return "widen" if out.dtype.itemsize > x.dtype.itemsize else "round", x
    return None


@_spelled("dropout")
def _dropout(out: Tensor, x: Term, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Any:
    return x if p == 0 or training is False else ("dropout", x, p, object())  # No two are equal.


def _reduction(op: str) -> Rule:
    def rule(out: Tensor, x: Term, dim: Any, keepdim: bool = False) -> Any:
        return (op, x) if keepdim and _is_last(x, dim) else None

    return rule


_RULES.update(mean=_reduction("mean"), sum=_reduction("sum"), amax=_reduction("max"))


@_spelled("max")
def _max(out: Any, x: Term, dim: Any, keepdim: bool = False) -> Any:
    return [("max", x), None] if keepdim and _is_last(x, dim) else None


@_spelled("var")
def _variance(
    out: Tensor, x: Term, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    is_plain = correction == 0 or (correction is None and not unbiased)
    return ("variance", x) if is_plain and keepdim and _is_last(x, dim) else None


@_spelled("softmax")
def _softmax(out: Tensor, x: Term, dim: Any, *rest: Any, **options: Any) -> Any:
    return ("softmax", x) if _is_last(x, dim) and out.dtype.itemsize >= x.dtype.itemsize else None


@_spelled("where")
def _where(out: Tensor, condition: Term, a: Any, b: Any) -> Any:
    return ("where", condition, a, b) if condition.dtype == torch.bool else None


@_spelled("rms_norm")
def _rms_norm(out: Tensor, input: Term, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return ("rms_norm", input, weight, eps) if _is_width(input, normalized_shape) else None


@_spelled("layer_norm")
def _layer_norm(
    out: Tensor,
    input: Term,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Any:
    return ("layer_norm", input, weight, bias, eps) if _is_width(input, normalized_shape) else None


@_spelled("scaled_dot_product_attention")
def _sdpa(
    out: Tensor,
    query: Term,
    key: Term,
    value: Term,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    return None if dropout_p or is_causal else ("sdpa", query, key, value, attn_mask, scale)


@_spelled("einsum")
def _einsum(out: Tensor, equation: str, a: Term, b: Term) -> Any:
    left, right, result = (*equation.replace(" ", "").replace("->", ",").split(","), "")[:3]
    lead, i, k, j = left[:-2], left[-2:-1], left[-1:], result[-1:]
    if result != lead + i + j or len({*lead.replace(".", ""), i, j, k}) != len(lead.replace(".", "")) + 3:
        return None
    if right == lead + j + k:
        return "matmul", a, Term("transpose", (b,), b.node, b.value.mT, ("transposed", b.key))
    return ("matmul", a, b) if right == lead + k + j else None


@_spelled("transpose", "swapaxes")
def _transpose(out: Tensor, x: Term, dim0: int, dim1: int) -> Any:
    if not x.ndim:
        return None
    return _permute(out, x, *({dim0 % x.ndim: dim1, dim1 % x.ndim: dim0}.get(d, d) for d in range(x.ndim)))


@_spelled("permute")
def _permute(out: Tensor, x: Term, *dims: Any) -> Any:
    dims = dims[0] if dims and isinstance(dims[0], tuple | list) else dims  # type: ignore[assignment]
    if not (x.ndim and all(isinstance(dim, int) for dim in dims)):
        return None
    order = tuple(dim % x.ndim for dim in dims)
    return (
        ("transpose", x) if order == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) else ("permute", x, order)
    )


@_spelled("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "view_as", "reshape_as")
def _reshape(out: Tensor, x: Term, *args: Any, **kwargs: Any) -> Any:
    if out.dtype != x.dtype:
        return "bits", x
    if same_shape(out.shape, x.shape):
        return x
    if x.op == "stack" and same_shape(out.shape[:-1], x.shape[:-2]):
        return "weave", *x.args
    return "reshape", x


@_spelled("repeat_interleave")
def _repeat_interleave(out: Tensor, x: Term, repeats: int, dim: int) -> Any:
    return ("repeat", x, repeats, dim % x.ndim) if x.ndim else None


@_spelled("cat", "concat", "concatenate")
def _cat(out: Tensor, tensors: Any, dim: Any = 0, *, axis: Any = None) -> Any:
    if not _are_terms(tensors) or not _is_last(tensors[-1], dim if axis is None else axis):
        return None
    kept = [x for x in tensors if x.width != 0]
    return ("cat", *kept) if len(kept) != 1 or kept[0].dtype != out.dtype else kept[0]


@_spelled("stack")
def _stack(out: Tensor, tensors: Any, dim: Any = 0) -> Any:
    return (
        ("stack", *tensors)
        if _are_terms(tensors) and len(tensors) == 2 and dim in (-1, out.ndim - 1)
        else None
    )


def _part(x: Term, taken: slice) -> Any:
    bounds = (taken.start, taken.stop, taken.step)
    if bounds in ((None, -1, None), (0, -1, None)):
        return "all but last", x
    if x.width is None or not all(bound is None or isinstance(bound, int) for bound in bounds):
        return None
    kept = range(x.width)[taken]
    if len(kept) == x.width:
        return x
    return "part", x, kept.start, kept.start + (len(kept) - 1) * kept.step + 1, kept.step


def _selected(x: Term, dim: int, index: int) -> Any:
    """Of the two that the last dimension, or the one before, holds."""
    if fixed(x.shape[dim]) != 2 or index not in (0, 1):
        return None
    source = x.args[0] if x.op == "reshape" else None
    if source and source.width and same_shape(source.shape[:-1], x.shape[:-2]):
        half = source.width // 2
        return _part(source, slice(index, None, 2) if dim == -1 else slice(index * half, (index + 1) * half))
    return "selected", x, dim, index


@_spelled("chunk", "split", "tensor_split")
def _split(out: Any, x: Term, *args: Any, **kwargs: Any) -> Any:
    widths = [fixed(piece.shape[-1]) for piece in out] if isinstance(out, tuple | list) else []
    if None in widths or len(out) < 2 or sum(widths) != x.width:
        return None
    return [_part(x, slice(sum(widths[:place]), sum(widths[: place + 1]))) for place in range(len(out))]


@_spelled("unbind")
def _unbind(out: Any, x: Term, dim: int = 0) -> Any:
    dim = dim % x.ndim - x.ndim
    return [_selected(x, dim, index) for index in range(len(out))] if dim >= -2 else None


@_spelled("narrow")
def _narrow(out: Tensor, x: Term, dim: int, start: int, length: int) -> Any:
    return _part(x, slice(start, start + length)) if _is_last(x, dim) and start >= 0 else None


@_spelled("getattr", "builtins.getattr")
def _attribute(out: Any, x: Any, name: str) -> Any:
    if isinstance(x, list):
        return x[0] if name == "values" else None
    is_transpose = isinstance(x, Term) and (name == "mT" or (name == "T" and x.ndim == 2))
    return ("transpose", x) if is_transpose else None


@_spelled("getitem")
def _index(out: Any, x: Any, index: Any) -> Any:
    if not isinstance(x, Term):
        return x[index] if isinstance(x, list) and isinstance(index, int) else None
    index = index if isinstance(index, tuple) else (index,)
    if all(each is None or each is ... or each == slice(None) for each in index):
        return _reshape(out, x)
    last = last_index(x, index)
    found = _selected(x, -1, last) if is_number(last) else last and _part(x, last)
    is_constant = not any(isinstance(each, Term | list) for each in index)
    return found or (("indexed", x, repr(index)) if is_constant else None)


def last_index(x: Term, index: Any) -> Any:
    """The slice or the number, if an index selects along the last dimension alone."""
    *leading, last = index if isinstance(index, tuple) and index else (index,)
    is_whole = all(each is ... or each == slice(None) for each in leading)
    reaches = ... in leading or len(leading) == x.ndim - 1
    return last if is_whole and reaches and (isinstance(last, slice) or is_number(last)) else None
