"""Recognises a layer by what it computes. A name proves nothing, and neither do outputs alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_SCALES = (1e-4, 1e-2, 1.0, 1e3)


class _Recorder(TorchDispatchMode):
    """Spells each result as an expression of the inputs."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.spelled = {id(tensor): (name, tensor) for name, tensor in inputs.items()}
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
        operands = ", ".join(map(self.spell, [*args, *(kwargs or {}).values()]))
        self.spelled[id(result)] = (f"{func.overloadpacket.__name__}({operands})", result)
        return result


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Sets aside the modes that the script may have entered."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def computes(
    layer: Callable[..., Any],
    shapes: dict[str, Sequence[int]],
    pattern: str,
    reference: Callable[..., Any],
) -> bool:
    """Whether `layer`, given tensors of `shapes`, makes the ATen calls of `pattern` and agrees with
    `reference` at every scale. The trace is taken in bf16, where every cast shows."""
    try:
        with _undisturbed():
            return _trace(layer, shapes) == pattern and _agrees(layer, shapes, reference)
    except Exception:  # Whatever it is, it is not the layer that we know.
        return False


def _trace(layer: Callable[..., Any], shapes: dict[str, Sequence[int]]) -> str | None:
    inputs = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    with _Recorder(inputs) as recorder:
        result = layer(*inputs.values())
    return None if recorder.mutates else recorder.spell(result)


def _agrees(
    layer: Callable[..., Any], shapes: dict[str, Sequence[int]], reference: Callable[..., Any]
) -> bool:
    generator = torch.Generator().manual_seed(0)
    for scale in _SCALES:
        inputs = [
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * scale
            for shape in shapes.values()
        ]
        results = (f(*inputs) for f in (layer, reference))
        got, wanted = (result if isinstance(result, tuple) else (result,) for result in results)
        if not all((a - b).abs().max() <= 1e-5 * b.abs().max() for a, b in zip(got, wanted, strict=True)):
            return False
    return True
