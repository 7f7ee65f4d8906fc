"""`op_db` has no ops on lists, so each overload is called with arguments made from its schema."""

import functools
import itertools

import torch

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.registry import aten_overload
from tests.opinfo import Family

_SHAPES = [(4, 5), (), (0, 3), (2, 3, 7), (33,)]


def _tensors(dtype, device, odd=False):
    """`odd` ones have gaps or another order, another dtype and special values."""
    make = functools.partial(torch.testing.make_tensor, dtype=dtype, device=device)
    if not odd:
        return [make(shape) for shape in _SHAPES]
    special = make(33, dtype=torch.float32)
    special[:4] = torch.tensor([float("nan"), float("inf"), -0.0, 0.0])
    return [make(5, 4).t(), make(()), make(0, 3), make(2, 3, 7, noncontiguous=True), special]


def _cloned(value):
    if isinstance(value, list):
        return [_cloned(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty_strided(value.shape, value.stride()).copy_(value)


def _call(overload, *args, **kwargs):
    return lambda: aten_overload(overload)(*_cloned(list(args)), **kwargs)


def _elementwise(dtype, device):
    overloads = [x for op in OPS.values() for x in op.aten if x.startswith("_foreach_") and "norm" not in x]
    for overload, (number, odd) in itertools.product(overloads, [(3, False), (0.75, True), (True, False)]):
        args, kwargs = [], {}
        for place, argument in enumerate(aten_overload(overload)._schema.arguments):
            value = {
                "List[Tensor]": _tensors(dtype, device, odd),
                "Tensor": torch.tensor(number, device=device),
                "List[number]": [number, 2, number, number, -1],
                "number": number,
            }[str(argument.type)]
            if odd and place == 1 and str(argument.type) == "List[Tensor]":
                value[0] = value[0][0]  # It broadcasts.
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                args.append(value)
        yield f"{overload} {number}", _call(overload, *args, **kwargs)


def _norms(dtype, device):
    for order, odd in itertools.product([0, 1, 2, 2.5, -1, float("inf"), -float("inf")], [False, True]):
        tensors = _tensors(dtype, device, odd)
        tensors = tensors if order in (1, 2) else [x for x in tensors if x.numel()]
        yield f"norm {order}", _call("_foreach_norm.Scalar", tensors, order)
    for wanted in (torch.float16, torch.float32, torch.float64):
        yield f"norm as {wanted}", _call("_foreach_norm.Scalar", _tensors(dtype, device), 2, wanted)
    yield "norm of nothing", _call("_foreach_norm.Scalar", _tensors(dtype, device), float("inf"))


def _adam(dtype, device):
    one = functools.partial(torch.tensor, dtype=torch.float32, device=device)
    names = ["_fused_adam_", "_fused_adam_.tensor_lr", "_fused_adamw_", "_fused_adamw_.tensor_lr"]
    for overload, (plain, found_inf) in itertools.product(names, [(True, 0), (False, 0), (False, 1)]):
        *lists, squares, peaks = (_tensors(dtype, device) for _ in range(5))
        lists += [[x.abs() for x in squares], [] if plain else [x.abs() for x in peaks]]
        options = {"beta1": 0.9 if plain else 0.3, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8}
        options |= {"lr": one(0.1) if "." in overload else 0.1, "amsgrad": not plain, "maximize": not plain}
        options |= {} if plain else {"grad_scale": one(4), "found_inf": one(found_inf)}
        yield overload, _call(overload, *lists, [one(step) for step in (1, 2, 3, 50, 9000)], **options)


def _loss_scaling(dtype, device):
    one = functools.partial(torch.tensor, device=device)
    for odd in (False, True):
        grads = _tensors(dtype, device, odd)
        yield "unscale", _call("_amp_foreach_non_finite_check_and_unscale_", grads, one([0.0]), one([0.25]))
    for scale, streak, found_inf in ((8.0, 0, 0.0), (8.0, 2, 0.0), (8.0, 2, 1.0), (3e38, 2, 0.0)):
        state = one(scale), one(streak, dtype=torch.int32), one(found_inf)
        yield "update_scale", _call("_amp_update_scale_", *state, 2.0, 0.5, 3)


def _extra(dtype, device):
    yield from _elementwise(dtype, device)
    yield from _norms(dtype, device)
    if dtype.is_floating_point:
        yield from _adam(dtype, device)
        yield from _loss_scaling(dtype, device)


FAMILY = Family(folders=["optim"], opinfos=[], extra=_extra)
