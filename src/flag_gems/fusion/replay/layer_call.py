"""One call of a layer's graph, apart from the tensors that change, so that it can be run on other ones."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion.replay import buckets, state
from flag_gems.fusion.replay.layout import Layout
from flag_gems.fusion.replay.padding import Padding
from flag_gems.fusion.transformers import cache, masks
from flag_gems.ops.fp8 import weights as fp8_weights
from flag_gems.runtime.tracing import are_ordinary

Link = Callable[[int, Tensor], Tensor]
"""Makes a value differentiable, given its place among the inputs that need a gradient."""


class _Mask:
    """One of transformers' that is a rule and segments. Only the segments are copied."""

    def __init__(self, mask_rule: masks.MaskRule, mask: Tensor) -> None:
        self.count, self._requested_rule = len(mask_rule.segments), replace(mask_rule, segments=())
        self._shape, self._dtype, self._device = tuple(mask.shape), mask.dtype, mask.device
        self.is_causal = mask_rule.offset == mask_rule.right == 0

    def shape(self, length: int) -> tuple[int, ...]:
        return (*self._shape[:2], length, length) if length else self._shape

    def key(self, length: int) -> tuple[Any, ...]:
        return self._requested_rule, self.count, self.shape(length)

    def rebuilt(self, segments: Sequence[Tensor], length: int) -> Tensor:
        mask_rule = replace(self._requested_rule, segments=tuple(segments))
        return masks.lazy_mask(mask_rule, self.shape(length), self._dtype, self._device)


class LayerCall:
    def __init__(
        self,
        graph: Callable[..., Any],
        layout: Layout,
        inputs: Sequence[Any],
        held: Sequence[Any] = (),
        has_fp8: bool = False,
    ) -> None:
        """`held` are the tensors and constants that the graph reads besides its inputs."""
        self._graph, self.layout, self._values = graph, layout, list(inputs)
        self._masks: dict[int, _Mask] = {}
        self.tensors: list[Tensor] = []
        """Those that are copied. A call that outlives its forward pass lets go of them."""
        places: list[int] = []
        for place in layout.copied:
            x, self._values[place] = inputs[place], None
            mask_rule = masks.rule_of(x) if x.ndim == 4 else None
            if mask_rule and mask_rule.whole:
                self._masks[place] = _Mask(mask_rule, x)
            own = mask_rule.segments if mask_rule and mask_rule.whole else (x,)
            self.tensors += own
            places += [place] * len(own)
        self.residents = [inputs[place] for place in layout.resident]
        self._copies = fp8_weights.refreshed(self.residents)
        self._held = [x for x in (*held, *itertools.chain(*self._copies.values())) if isinstance(x, Tensor)]
        self._constants = [x for x in held if not isinstance(x, Tensor)]
        self.needs_grad = [x.requires_grad for x in self.tensors]
        self.device, self.size = (
            inputs[layout.copied[0]].device,
            max(map(Tensor.numel, self.tensors), default=0),
        )
        self._autocast = (
            torch.is_autocast_enabled(self.device.type),
            torch.get_autocast_dtype(self.device.type),
        )
        self._is_grad_enabled = torch.is_grad_enabled()
        self.padding = Padding()
        self.dims: list[int | None] = [None] * len(self.tensors)
        self.result_dims: Sequence[int | None] = [None] * len(layout.have_gradients)
        # Dropout would draw other numbers at another shape.
        lengths = layout.lengths if layout.draws is False else None
        if lengths and all(x in self._masks and self._masks[x].is_causal for x in lengths.masks):
            self._pad(lengths, places, inputs)
        self.rounds_anew = has_fp8 and self.padding.length != self.padding.padded

    def _pad(self, lengths: buckets.Lengths, places: Sequence[int], inputs: Sequence[Any]) -> None:
        place, dim = next(iter(lengths.inputs.items()))
        length = inputs[place].shape[dim]
        self.padding = Padding(length, buckets.round_up(length, self.size))
        self.dims = [1 if place in self._masks else lengths.inputs.get(place) for place in places]
        self.result_dims, self.size = lengths.outputs, self.size // length * self.padding.padded

    def why_not(self) -> str | None:
        if not are_ordinary((*self.tensors, *self.residents)):
            return "one of its tensors is of a subclass"
        if not any(self.layout.have_gradients):
            return None
        if any(map(Tensor.is_inference, self.residents)):
            return "one of its buffers was made in inference mode, so a change to it would not show"
        return None if self._is_grad_enabled else "it turns gradients on for itself"

    def addresses(self) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, self.residents + self._held))

    def shapes(self) -> tuple[Any, ...]:
        """With the addresses, all that a recording bakes in and Dynamo's guards leave open."""
        padded = self.padding.padded
        return (
            *map(self.padding.shape, self.tensors, self.dims),
            *(mask.key(padded) for mask in self._masks.values()),
            *map(self._numbered(padded).__getitem__, self.layout.numbers),
            *self._constants,
            state.kernel_choices(),
        )

    def differentiable(self) -> list[Tensor]:
        return [
            *(x for x in self.tensors if x.requires_grad),
            *map(self._values.__getitem__, self.layout.trained),
        ]

    def gradient_dims(self) -> list[int | None]:
        dims = [dim for dim, needs in zip(self.dims, self.needs_grad, strict=True) if needs]
        return dims + [None] * len(self.layout.trained)

    def cache_indices(self) -> list[list[int]]:
        return [[read(self._values) for read in readers] for readers in self.layout.cache_indices]

    def buffers(self) -> list[Tensor]:
        return list(map(self.padding.buffer_for, self.tensors, self.dims))

    def run(
        self, tensors: Sequence[Tensor], is_padded: bool = False, link: Link | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and the inputs to differentiate them by. Nothing of the script's sees a gradient."""
        length, leaves = self.padding.padded if is_padded else self.padding.length, list[Tensor]()

        def linked(x: Tensor) -> Tensor:
            leaves.append(link(len(leaves), x.detach()) if link else x.detach().requires_grad_())
            return leaves[-1]

        with self._modes(), fp8_weights.using(self._copies), cache.using(deferred := cache.Deferred()):
            own = iter([linked(x) if needs else x for x, needs in zip(tensors, self.needs_grad, strict=True)])
            inputs = self._numbered(length)
            for place in self.layout.copied:
                mask = self._masks.get(place)
                inputs[place] = (
                    mask.rebuilt([next(own) for _ in range(mask.count)], length) if mask else next(own)
                )
            for place in self.layout.trained:
                inputs[place] = linked(inputs[place])
            return [*self._graph(*inputs), *deferred.tensors], leaves

    def _numbered(self, length: int) -> list[Any]:
        values = list(self._values)
        for place in self.layout.lengths.numbers if length and self.layout.lengths else ():
            values[place] = length
        return values

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        """Those of the call. A cached cast would be baked into a graph, and go stale."""
        enabled, dtype = self._autocast
        casting = torch.autocast(self.device.type, dtype, enabled, cache_enabled=False)
        with torch.set_grad_enabled(self._is_grad_enabled), casting:
            yield
