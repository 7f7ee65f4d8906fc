"""A padded batch as its layers get it: its masks, and its tensors in either layout."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.fusion.transformers import masks
from flag_gems.fusion.transformers.masks import LazyMask, MaskRule
from flag_gems.fusion.unpadding.packing import Packing
from flag_gems.fusion.unpadding.padded import Padded, map_tensors, pack, with_zeros
from flag_gems.runtime.torch_adapter import mark_dynamic


class Batch:
    def __init__(self, packing: Packing, rules: WeakIdKeyDictionary | None = None) -> None:
        self.packing = packing
        self.rules: Any = rules or {}
        """Of each of the model's masks, its `MaskRule` without segments."""
        self._shared = WeakIdKeyDictionary()
        """The packed form of what every layer is given: masks, positions and RoPE's tables."""
        self._placeholders: dict[Any, Tensor] = {}

    @classmethod
    def of_padded_masks(cls, packing: Packing, tensors: list[Tensor]) -> "Batch":
        rules = WeakIdKeyDictionary()
        rules.update({mask: masks.rule_of(mask) for mask in tensors if type(mask) is LazyMask})
        return cls(packing, rules)

    def rule_of(self, x: Any) -> MaskRule | None:
        return self.rules.get(x) if self.rules and isinstance(x, Tensor) and type(x) is not Padded else None

    def packed(self, arguments: Any, hidden: Tensor | None) -> Any:
        def one(x: Tensor) -> Tensor:
            if x is hidden or type(x) is Padded or x.requires_grad:
                return pack(x, self.packing) if self.packing.is_padded(x) else x
            if (found := self._shared.get(x)) is None:
                if mask_rule := self.rule_of(x):
                    found = self._shared[x] = self.packing.packed_mask(mask_rule, x.dtype)
                elif self.packing.is_padded(x):
                    found = self._shared[x] = pack(x, self.packing)
            return x if found is None else found

        return map_tensors(one, arguments)

    def has_dense_mask(self) -> bool:
        """Whether attention has fallen back, and so computed every pair of packed rows."""
        return any(type(x) is LazyMask and x.is_read for x in self._shared.values())

    def padded(self, arguments: Any) -> Any:
        """Real tensors that pass for the `placeholders`. Rows that were not computed are zeros."""

        def one(x: Tensor) -> Tensor:
            if mask_rule := self.rule_of(x):
                mask = self.packing.padded_mask(mask_rule, x.dtype)
                _of_any_size(mask.placeholder, (0, 2, 3))
                return mask
            if not self.packing.is_padded(x):
                return x
            values = (with_zeros(x) if type(x) is Padded else x).detach()
            copy = values.clone(memory_format=torch.contiguous_format)
            return _of_any_size(copy.requires_grad_(x.requires_grad), (0, 1))

        return map_tensors(one, arguments)

    def placeholders(self, arguments: Any) -> Any:
        """For capturing and guards. They have the padded shapes, so Python branches as it does in stock."""
        places = iter(range(2**31))

        def one(x: Tensor) -> Tensor:
            key = next(places), (shape := x.shape), (dtype := x.dtype), (needs_grad := x.requires_grad)
            if (found := self._placeholders.get(key)) is None:
                options: Any = {"dtype": dtype, "device": x.device}
                if self.rule_of(x):
                    found = _of_any_size(torch.empty((), **options).expand(shape), (0, 2, 3))
                elif self.packing.is_padded(x):
                    found = _of_any_size(torch.empty(shape, **options, requires_grad=needs_grad), (0, 1))
                else:
                    return x
                self._placeholders[key] = found
            return found

        return map_tensors(one, arguments)

    def release(self) -> None:
        """A checkpoint keeps the batch until its backward pass, and needs none of these."""
        self._placeholders.clear()


def _of_any_size(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    for dim in dims:
        if x.shape[dim] > 1:
            mark_dynamic(x, dim)
    return x
