"""A language model's logits, postponed in the hope that only cross-entropy wants them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.functional.cross_entropy import cross_entropy_op
from flag_gems.functional.loss import linear_cross_entropy
from flag_gems.functional.tracing import is_autocasting
from flag_gems.integrations.lazy_tensor import later
from flag_gems.integrations.postponed import Postponed
from flag_gems.ops.loss.totals import REDUCTIONS

Step = Callable[[Tensor], Tensor]


@dataclass
class Projection:
    """One call of the output layer."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    chunked: bool
    """Whether the loss should do without the logits."""
    differentiated: bool
    made: dict[tuple[Step, ...], Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Recipe:
    """The logits are outer * tanh(inner * projection) if `capped`, and else inner * projection."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    """The same, as the model spelled it."""
    inner: float = 1.0
    outer: float = 1.0
    capped: bool = False


class Logits(Postponed):
    def __init__(self, projection: Projection, recipe: _Recipe | None = None) -> None:
        self._projection = projection
        hidden = projection.hidden
        self._recipe = recipe or _Recipe((*hidden.shape[:-1], projection.weight.shape[0]), hidden.dtype)
        self.shape, self.dtype, self.device = (
            torch.Size(self._recipe.shape),
            self._recipe.dtype,
            hidden.device,
        )

    @property
    def is_made(self) -> bool:
        return bool(self._projection.made)

    def value(self) -> Tensor:
        return self._after(self._recipe.steps)

    def _after(self, steps: tuple[Step, ...]) -> Tensor:
        source = self._projection
        if source.differentiated and not torch.is_grad_enabled():
            raise RuntimeError(
                "this model reads its logits where autograd cannot follow; pass fused_loss=False to flag_gems"
            )
        if steps not in source.made:
            made = (
                steps[-1](self._after(steps[:-1]))
                if steps
                else F.linear(source.hidden, source.weight, source.bias)
            )
            source.made[steps] = made
        return source.made[steps]

    def lazily(self, on_read: Callable[[], None]) -> Tensor:
        source, steps = self._projection, self._recipe.steps

        def compute(*inputs: Any) -> Tensor:
            return functools.reduce(lambda x, step: step(x), steps, F.linear(*inputs))

        return later(compute, (source.hidden, source.weight, source.bias), self.shape, self.dtype, on_read)

    def _then(self, step: Step, **changes: Any) -> "Logits":
        return Logits(self._projection, replace(self._recipe, steps=(*self._recipe.steps, step), **changes))

    def _scaled(self, step: Step, factor: Any, inverse: bool = False) -> Any:
        if self.is_made or not (isinstance(factor, int | float) and 0 < factor < math.inf):
            return step(self.value())
        side = "outer" if self._recipe.capped else "inner"
        return self._then(step, **{side: getattr(self._recipe, side) * (1 / factor if inverse else factor)})

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(lambda x: x * factor, factor)

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(lambda x: x / divisor, divisor, inverse=True)

    def tanh(self) -> Any:
        return (
            self.value().tanh()
            if self.is_made or self._recipe.capped
            else self._then(torch.tanh, capped=True)
        )

    def float(self) -> Any:
        return self.value().float() if self.is_made else self._then(_widened, dtype=torch.float32)

    def view(self, *shape: Any) -> Any:
        classes = self.shape[-1]
        if self.is_made or shape != (-1, classes):
            return self.value().view(*shape)
        return self._then(_as_rows, shape=(math.prod(self.shape[:-1]), classes))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        is_loss = function is F.cross_entropy and isinstance(args[0], Logits)
        loss = args[0]._cross_entropy(*args[1:], **(kwargs or {})) if is_loss else None
        return super().__torch_function__(function, types, args, kwargs) if loss is None else loss

    def _cross_entropy(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Tensor | None:
        source, recipe = self._projection, self._recipe
        are_classes = (
            isinstance(target, Tensor) and target.dtype == torch.int64 and target.shape == self.shape[:1]
        )
        is_plain = size_average is None and reduce is None and weight is None and reduction in REDUCTIONS
        if (
            self.is_made
            or len(self.shape) != 2
            or not (are_classes and is_plain and 0 <= label_smoothing <= 1)
        ):
            return None
        if source.chunked:
            loss = linear_cross_entropy(
                source.hidden.flatten(0, -2),
                source.weight,
                target,
                source.bias,
                reduction=reduction,
                ignore_index=ignore_index,
                label_smoothing=label_smoothing,
                softcap=recipe.outer if recipe.capped else None,
                logit_scale=recipe.inner * recipe.outer,
            )
        else:  # The kernel widens as it reads, which saves the fp32 copy.
            steps = recipe.steps
            while steps and steps[-1] in (_widened, _as_rows):
                steps = steps[:-1]
            options = REDUCTIONS[reduction], True, ignore_index, label_smoothing + 0.0, 0.0, 0.0, 1.0
            loss = cross_entropy_op(_as_rows(self._after(steps)), target, None, *options)[0]
        return loss if is_autocasting(source.hidden) else loss.to(self.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.float()


def _as_rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])
