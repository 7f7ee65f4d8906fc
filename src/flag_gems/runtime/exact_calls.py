"""The `exact` items of a shapes file: calls in all the detail that decides which kernels they compile."""

import json
import math
import os
from dataclasses import dataclass

import torch
import yaml

from flag_gems.backends import ConfigError, read_yaml
from flag_gems.backends.limits import parse_json
from flag_gems.runtime.call_text import decode, decode_arguments, encode, encode_arguments
from flag_gems.runtime.registry import OPS, Case, Op
from flag_gems.runtime.shapes_file import read_shapes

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
