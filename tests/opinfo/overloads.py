"""Repeats a call through the other overloads of its op that take the same arguments."""

import functools

import torch

from flag_gems.backends import active_backend
from flag_gems.dispatch.aten import key_set
from flag_gems.dispatch.numbers import accepting_numbers
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.registry import aten_overload
from tests.opinfo.exemptions import IGNORES_STRIDES_OF_OUT


@functools.cache
def _signature(overload):
    arguments = aten_overload(overload)._schema.arguments
    return [(str(x.type), x.kwarg_only) for x in arguments if not x.is_out]


def _outs(overload):
    return [x.name for x in aten_overload(overload)._schema.arguments if x.is_out]


def _call(overload, arguments, outs=()):
    aten = aten_overload(overload)
    copy = arguments.copied()
    kwargs = {
        name: value for name, value in copy.kwargs.items() if name in {x.name for x in aten._schema.arguments}
    }
    keys = key_set(active_backend().dispatch_key)
    return accepting_numbers(aten, aten.redispatch)(keys, *copy.args, **kwargs | dict(outs))


def _to_resize(x):
    return x.new_empty(0)


def _ready(x):
    return torch.full_like(x, 1)


def _spread_out(x):
    return torch.ones((*x.shape, 2), dtype=x.dtype, device=x.device)[..., 0]


def sibling_calls(checked, results, turn):
    """`results` are PyTorch's for the checked call. `turn` picks the kind of `out=`."""
    for overload in OPS[checked.op.name].aten:
        make_out = (_to_resize, _ready, _ready if overload in IGNORES_STRIDES_OF_OUT else _spread_out)[
            turn % 3
        ]
        if overload != checked.name and _signature(overload) == _signature(checked.name):
            yield overload, functools.partial(_sibling_call, overload, checked.arguments, results, make_out)


def _sibling_call(overload, arguments, results, make_out):
    names = _outs(overload)
    return _call(overload, arguments, zip(names, map(make_out, results[: len(names)]), strict=True))


def native_results(checked):
    results = _call(checked.name, checked.arguments)
    return list(results) if isinstance(results, tuple | list) else [results]
