"""Copies tensors into and out of a graph's buffers, whose length may be rounded up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_FEW, _SMALL = 3, 2**18
"""More than a few small tensors, such as adapters' gradients, are copied in one launch."""

Groups = Sequence[tuple[Sequence[int], list[Tensor]]]
"""Buffers of one dtype, with their places among all."""


@dataclass(frozen=True)
class Padding:
    length: int = 0
    padded: int = 0

    def shape(self, x: Tensor, dim: int | None) -> tuple[int, ...]:
        return tuple(x.shape) if dim is None else (*x.shape[:dim], self.padded, *x.shape[dim + 1 :])

    def buffer_for(self, x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return torch.empty_like(x, requires_grad=False)
        return torch.empty_permuted(self.shape(x, dim), x.dim_order(), dtype=x.dtype, device=x.device)

    def fill(
        self,
        buffers: Sequence[Tensor],
        values: Sequence[Tensor],
        dims: Sequence[int | None],
        zeros: bool = False,
    ) -> None:
        """With no gradient mode."""
        for buffer, x, dim in zip(buffers, values, dims, strict=True):
            if dim is None or self.length == self.padded:
                buffer.copy_(x)
                continue
            buffer.narrow(dim, 0, self.length).copy_(x)
            rest = buffer.narrow(dim, self.length, self.padded - self.length)
            rest.zero_() if zeros else rest.copy_(x.narrow(dim, self.length - 1, 1))

    def copies(
        self, buffers: Sequence[Tensor | None], dims: Sequence[int | None], groups: Groups = ()
    ) -> list[Any]:
        """Of the real tokens, in memory of their own. Each of `groups` is copied in one launch."""
        parts: list[Any] = [None] * len(buffers)
        for places, group in groups:
            for place, x in zip(places, clone_all(group), strict=True):
                parts[place] = x
        for place, (buffer, dim) in enumerate(zip(buffers, dims, strict=True)):
            if buffer is not None and parts[place] is None:
                real = (
                    buffer
                    if dim is None or self.length == self.padded
                    else buffer.narrow(dim, 0, self.length)
                )
                parts[place] = real.clone()
        return parts


def small_groups(buffers: Sequence[Tensor | None], dims: Sequence[int | None]) -> Groups:
    groups: dict[torch.dtype, tuple[list[int], list[Tensor]]] = {}
    for place, (x, dim) in enumerate(zip(buffers, dims, strict=True) if len(buffers) > _FEW else ()):
        if x is not None and dim is None and x.is_floating_point() and x.numel() <= _SMALL:
            places, group = groups.setdefault(x.dtype, ([], []))
            places.append(place)
            group.append(x)
    return list(groups.values())


def clone_all(group: list[Tensor]) -> Sequence[Tensor]:
    """Tensors of one dtype, in few launches."""
    # Older releases have no `_foreach_clone`. This is exact, and no kernel of ours is in its way.
    return torch._foreach_maximum(group, group)
