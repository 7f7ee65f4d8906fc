"""Copies of a call's arguments, for PyTorch to compute on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Arguments:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        found: list[Any] = []
        self._mapped(found.append)
        return [value for value in found if isinstance(value, Tensor)]

    def copied(self) -> "Arguments":
        """With the same strides, and sharing memory where the originals do."""
        storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

        def copy(x: Any) -> Any:
            if type(x) is torch.Generator:
                return x.clone_state()
            if not isinstance(x, Tensor):
                return x
            if (storage := x.untyped_storage()) not in storages:
                storages[storage] = storage.clone()
            blank: Any = torch.empty(0, dtype=x.dtype, device=x.device)
            return blank.set_(storages[storage], x.storage_offset(), x.shape, x.stride())

        return self._mapped(copy)

    def in_fp64(self, jitter: float = 0.0, seed: int = 0) -> "Arguments":
        """`jitter` moves each value by up to that share of itself."""
        generator = torch.Generator().manual_seed(seed)

        def widen(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_floating_point:
                return torch.float64
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                return x
            wide = x.to(torch.float64, copy=True)
            if jitter:
                noise = torch.empty(x.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
                wide *= 1 + jitter * noise.to(x.device)
            return wide

        return self.copied()._mapped(widen)

    def _mapped(self, change: Callable[[Any], Any]) -> "Arguments":
        def walk(value: Any) -> Any:
            return [walk(item) for item in value] if isinstance(value, list | tuple) else change(value)

        return Arguments(walk(self.args), {name: walk(value) for name, value in self.kwargs.items()})

    def __str__(self) -> str:
        return ", ".join([*map(_spelled, self.args), *(f"{k}={_spelled(v)}" for k, v in self.kwargs.items())])


def _spelled(value: Any) -> str:
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f" strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    return repr(value)
