"""A key-value cache of fixed size whose length is on the device, so that one graph serves every token."""

import functools
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion.transformers import cache


def static_cache(dynamic: Any, capacity: int) -> Any:
    """With the layers and the batch of transformers' own, and empty."""
    return _kind(cache.base_class())(dynamic, capacity)


def bytes_a_token(dynamic: Any) -> int:
    return sum(x.nbytes // x.shape[2] for layer in dynamic.layers for x in (layer.keys, layer.values))


@functools.cache
def _kind(base: type) -> type:
    class StaticCache(base):  # type: ignore[misc]
        """A token's slot is its place in the sequence. The mask hides the slots that are not yet written."""

        is_static = is_compileable = True

        def __init__(self, dynamic: Any, capacity: int) -> None:
            super().__init__(layers=[])
            self._is_sliding = list(dynamic.is_sliding)
            self.keys, self.values = (
                [x.new_empty(*x.shape[:2], capacity, x.shape[3]) for x in tensors]
                for tensors in zip(*((layer.keys, layer.values) for layer in dynamic.layers), strict=True)
            )
            self.length = torch.zeros(1, dtype=torch.long, device=self.keys[0].device)
            self.capacity = capacity
            self.slots = self.length.new_empty(capacity)
            self.blank = cache.static_blank(type(self), self.slots)

        def load(self, dynamic: Any) -> None:
            # A hidden slot's weight is 0, which would not cancel a NaN.
            torch._foreach_zero_([*self.keys, *self.values])
            length = dynamic.get_seq_length()
            for layer, keys, values in zip(dynamic.layers, self.keys, self.values, strict=True):
                kept = slice(length - layer.keys.shape[2], length)  # A window has dropped the others.
                keys[:, :, kept], values[:, :, kept] = layer.keys, layer.values
            self.length.fill_(length)

        def store(self, dynamic: Any, length: int) -> None:
            """Appends the tokens that it lacks."""
            new = slice(dynamic.get_seq_length(), length)
            for index in range(len(self.keys) if new.start < length else 0):
                dynamic.update(self.keys[index][:, :, new], self.values[index][:, :, new], index)

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            pairs = (self.keys[layer_idx], keys), (self.values[layer_idx], values)
            return tuple(stored.index_copy_(2, self.length, new.to(stored.dtype)) for stored, new in pairs)

        def get_seq_length(self, layer_idx: int = 0) -> Tensor:
            return self.length[0]

        def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
            return self.capacity, 0

        @property
        def is_sliding(self) -> list[bool]:
            return self._is_sliding

    return StaticCache
