"""Recognises a layer by what it computes. A name proves nothing, and neither do outputs alone."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flag_gems.runtime import calls

Name = TypeVar("Name")

_SCALES = (1e-4, 1e-2, 1.0, 1e3)


class _Recorder(TorchDispatchMode):
    """Spells each result as an expression of the inputs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.spelled = {id(tensor): (f"input{place}", tensor) for place, tensor in enumerate(inputs)}
        self.mutates = False

    def spell(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self.spelled.get(id(value), ("unknown",))[0]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.spell, value))}]"
        return "end" if value == 2**63 - 1 else str(value).removeprefix("torch.")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.mutates |= func._schema.is_mutable
        name, operands = (
            func.overloadpacket.__name__,
            list(map(self.spell, [*args, *(kwargs or {}).values()])),
        )
        if name == "_to_copy" and result.device == args[0].device:
            operands[1:] = [self.spell(result.dtype)]  # `to` and `type_as` say the same in different words.
        elif name in ("add", "mul") and len(operands) == 2:
            operands.sort()
        self.spelled[id(result)] = (f"{name}({', '.join(operands)})", result)
        return result


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Sets aside the modes that the script may have entered."""
    with (
        calls.set_aside(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def first_match(
    layer: Callable[..., Any], shapes: Sequence[Sequence[int]], known: Mapping[Name, Callable[..., Any]]
) -> Name | None:
    """The known function that makes the same ATen calls as `layer`, given tensors of `shapes`, and agrees
    with it at every scale. The trace is taken in bf16, where every cast shows."""
    with contextlib.suppress(Exception), _undisturbed():  # Whatever raises is not a layer that we know.
        trace = _trace(layer, shapes)
        for name, function in known.items():
            if trace and trace == _known_trace(function, tuple(shapes)) and _agrees(layer, shapes, function):
                return name
    return None


def _trace(layer: Callable[..., Any], shapes: Sequence[Sequence[int]]) -> str | None:
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    with _Recorder(inputs) as recorder:
        result = layer(*inputs)
    return None if recorder.mutates else recorder.spell(result)


_known_trace = functools.lru_cache(_trace)


def _agrees(
    layer: Callable[..., Any], shapes: Sequence[Sequence[int]], reference: Callable[..., Any]
) -> bool:
    generator = torch.Generator().manual_seed(0)
    for scale in _SCALES:
        inputs = [
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * scale
            for shape in shapes
        ]
        results = (f(*inputs) for f in (layer, reference))
        got, wanted = (result if isinstance(result, tuple) else (result,) for result in results)
        if not all((a - b).abs().max() <= 1e-5 * b.abs().max() for a, b in zip(got, wanted, strict=True)):
            return False
    return True
