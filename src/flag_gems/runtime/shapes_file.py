"""Calls by their shapes, as a YAML file that a run records or a person writes. See docs/tuning.md."""

import contextlib
import inspect
import math
import os
import re
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Union, get_args, get_origin

import torch
import yaml

from flag_gems.backends import read_yaml
from flag_gems.backends.section import Section
from flag_gems.runtime.registry import OPS, Case, Op
from flag_gems.runtime.specs import ALIGNMENT, ScalarSpec, TensorSpec, dense_strides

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
    file = Section(read_yaml(path), str(path))
    file.text("format", among=("1",))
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
