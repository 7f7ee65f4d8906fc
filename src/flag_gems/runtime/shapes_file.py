"""Calls by their shapes, as a YAML file that a run records or a person writes. See docs/tuning.md."""

import contextlib
import inspect
import json
import math
import os
import re
import types
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Union, get_args, get_origin

import torch
import yaml

from flag_gems.backends import ConfigError, read_yaml
from flag_gems.backends.files import Section, parse_json, read_versioned
from flag_gems.runtime.registry import OPS, Case, Op
from flag_gems.runtime.specs import ALIGNMENT, GeneratorSpec, ScalarSpec, TensorSpec, dense_strides

# A call's arguments as JSON values, with each type kept. Reading them back runs no code.

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def encode_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Raises TypeError for a value that has no such form."""
    return {"args": encode(args), "kwargs": {name: encode(value) for name, value in kwargs.items()}}


def decode_arguments(call: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(decode(call["args"])), {name: decode(value) for name, value in call["kwargs"].items()}


def encode(value: Any) -> Any:
    match value:
        case list() | tuple():
            return [encode(item) for item in value]
        case TensorSpec():
            fields = asdict(value) | {"dtype": str(value.dtype).removeprefix("torch.")}
            return {"tensor": {name: x for name, x in fields.items() if name != "slot"}}
        case GeneratorSpec():
            return {"generator": value.slot}
        case torch.device():
            return {"device": str(value)}
        case None | bool() | int() | float() | str():
            return value
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    raise TypeError(f"an argument of type {type(value).__name__} cannot be written to a file")


def decode(value: Any) -> Any:
    """Raises ValueError, TypeError or KeyError for what `encode` did not write."""
    match value:
        case list():
            return [decode(item) for item in value]
        case {"tensor": fields}:
            sizes = {name: tuple(fields[name]) for name in ("shape", "strides")}
            return TensorSpec(**fields | sizes | {"dtype": decode({"torch": fields["dtype"]})})
        case {"generator": slot}:
            return GeneratorSpec(slot)
        case {"device": name}:
            return torch.device(name)
        case {"torch": name} if isinstance(vars(torch).get(name), _NAMED):
            return vars(torch)[name]
        case dict():
            raise ValueError(f"{value} is not an argument that this version knows")
    return value


HEADER = "format: 1\ncalls:\n"

_PARSERS: dict[Any, tuple[type, ...]] = {int: (int,), float: (float,), ScalarSpec: (int, float), str: (str,)}
_KIND_NAMES: dict[Any, str] = {
    TensorSpec: "a tensor such as {shape: [8, 64], dtype: bfloat16}",
    ScalarSpec: "a number",
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    str: "text",
    torch.dtype: "a dtype",
    type(None): "null",
}


FORMAT = 1


@dataclass(frozen=True)
class Workload:
    op: Op
    case: Case
    tf32: bool = False


def _signature(op: Op) -> inspect.Signature:
    """The planner's, less its context."""
    signature = inspect.signature(op.planner)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def as_line(workload: Workload) -> str:
    """One item of the list that follows HEADER."""
    named = _signature(workload.op).bind(*workload.case.args, **workload.case.kwargs).arguments
    call: dict[str, Any] = {"op": workload.op.name, "args": {name: _plain(x) for name, x in named.items()}}
    if workload.tf32:
        call["tf32"] = True
    return "- " + yaml.safe_dump(call, default_flow_style=True, sort_keys=False, width=math.inf)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value)
    if not isinstance(value, TensorSpec):
        return float(value) if isinstance(value, float) else value  # YAML cannot write numpy's floats.
    tensor: dict[str, Any] = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if value.strides != dense_strides(value.shape):
        tensor["strides"] = list(value.strides)
    if not value.aligned:
        tensor["offset"] = value.start % ALIGNMENT // value.dtype.itemsize
    return tensor


def read_shapes(path: str | os.PathLike[str]) -> list[Workload]:
    """Raises ConfigError, naming the call and the argument."""
    file = read_versioned(path, FORMAT)
    file.allow_only(("format", "calls"))
    calls = file.values.get("calls")
    if not calls or not isinstance(calls, list):
        raise file.error("calls", "expected a list of one call or more")
    items = {n: Section(call, file.file, (f"call {n}",)) for n, call in enumerate(calls, 1)}
    return [_workload(item, n) for n, item in items.items() if "exact" not in item]  # See exact_calls.py.


def _workload(call: Section, number: int) -> Workload:
    call.allow_only(("op", "args", "label", "tf32"))
    op = OPS[call.text("op", among=OPS)]
    args, signature = call.section("args"), _signature(op)
    args.allow_only(signature.parameters)
    try:
        values = {name: _value(args, name, _kinds(signature.parameters[name].annotation)) for name in args}
        bound = signature.bind(**values)
    except TypeError as error:
        raise args.error(None, str(error)) from None
    if call.values.get("label"):
        label = call.prose("label")
    else:
        tensors = [x for x in bound.arguments.values() if isinstance(x, TensorSpec)]
        label = " ".join([f"call {number}", *("x".join(map(str, x.shape)) for x in tensors[:2])])
    return Workload(op, Case(label, bound.args, bound.kwargs), call.flag("tf32", False))


def _value(args: Section, name: str, kinds: tuple[Any, ...]) -> Any:
    """The argument as the first of `kinds`, the types that the planner declares for it, that it can be."""
    value = args.values[name]
    if value in (None, "None") and type(None) in kinds:
        return None
    if isinstance(value, Mapping) and TensorSpec in kinds:
        return _tensor(args.section(name))
    for kind in kinds:
        if isinstance(value, list) and get_origin(kind) in (list, tuple, Sequence):
            items = Section(
                {f"item {n}": item for n, item in enumerate(value, 1)}, args.file, (*args.path, name)
            )
            return [_value(items, key, _kinds(get_args(kind)[0])) for key in items]
        if not isinstance(value, str):
            continue
        if kind is bool:
            return args.flag(name, False)
        if kind is torch.dtype:
            return _dtype(args, name, value)
        for parse in _PARSERS.get(kind, ()):
            with contextlib.suppress(ValueError):
                return parse(value)
    expected = " or ".join(dict.fromkeys(_KIND_NAMES.get(kind, "a list") for kind in kinds))
    raise args.error(name, f"expected {expected}, found {'nothing' if value is None else repr(value)}")


def _kinds(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[:1]
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def _dtype(section: Section, key: str, name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise section.error(key, f"{name!r} is not one of torch's dtypes, such as bfloat16")
    return dtype


def _tensor(tensor: Section) -> TensorSpec:
    tensor.allow_only(("shape", "dtype", "strides", "offset"))

    def counts(key: str) -> tuple[int, ...]:
        for text in (texts := tensor.texts(key)):
            # A leading zero is what is left of a thousands separator: [4,096] has two items.
            if not re.fullmatch(r"0|[1-9][0-9]*(_[0-9]+)*", text):
                raise tensor.error(key, f"expected whole numbers in digits alone, found {text!r}")
        return tuple(map(int, texts))

    if tensor.values.get("shape") is None:
        raise tensor.error("shape", "is required")
    spec = TensorSpec.dense(counts("shape"), _dtype(tensor, "dtype", tensor.text("dtype")))
    strides = counts("strides") or spec.strides
    if len(strides) != spec.ndim:
        raise tensor.error("strides", f"expected {spec.ndim}, one for each dimension, found {len(strides)}")
    return replace(spec, strides=strides, address=sum(counts("offset")) * spec.dtype.itemsize % ALIGNMENT)


# The `exact` items of a shapes file: calls in all the detail that decides which kernels they compile.

_SETTINGS = ("tf32", "deterministic", "default_dtype", "device")


@dataclass(frozen=True)
class ExactCall:
    op: Op
    overload: str | None
    """The ATen overload that it came through, whose arguments it has."""
    case: Case
    tf32: bool = False
    deterministic: bool = False
    default_dtype: torch.dtype = torch.float32
    device: torch.device | None = None


def exact_line(call: ExactCall) -> str:
    settings = {name: encode(getattr(call, name)) for name in _SETTINGS}
    exact = {"overload": call.overload, **encode_arguments(call.case.args, call.case.kwargs), **settings}
    # As JSON inside a string, because our YAML reader keeps no types: 1, 1.0 and "1" plan differently.
    item = {"op": call.op.name, "exact": json.dumps(exact, separators=(",", ":"))}
    return "- " + yaml.safe_dump(item, default_flow_style=True, sort_keys=False, width=math.inf)


def read_calls(path: str | os.PathLike[str]) -> list[ExactCall]:
    """Every call in a shapes file, exact or not. Raises ConfigError."""
    calls = [ExactCall(each.op, None, each.case, each.tf32) for each in read_shapes(path)]
    for number, item in enumerate(read_yaml(path)["calls"], 1):
        if "exact" in item:
            try:
                calls.append(_call(OPS[item["op"]], item["exact"], f"call {number}"))
            except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
                cause = f"{type(error).__name__}: {error}"
                raise ConfigError(f"{path}: call {number}: not as this flag_gems records ({cause})") from None
    return calls


def _call(op: Op, text: str, label: str) -> ExactCall:
    exact = parse_json(text)
    if exact["overload"] not in (None, *op.aten):
        raise ValueError(f"{op.name} does not serve {exact['overload']}")
    settings = {name: decode(exact[name]) for name in _SETTINGS}
    return ExactCall(op, exact["overload"], Case(label, *decode_arguments(exact)), **settings)
