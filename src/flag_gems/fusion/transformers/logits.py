"""A language model's logits, postponed in the hope that only cross-entropy wants them."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fusion.transformers.lazy_logits import (
    Apply,
    Loss,
    LossCall,
    Operands,
    Project,
    Source,
    Step,
    as_one_layer,
)
from flag_gems.ops.loss.cross_entropy_ops import cross_entropy_op
from flag_gems.ops.loss.linear_ops import chunked_loss, sweep
from flag_gems.ops.loss.reductions import REDUCTIONS
from flag_gems.runtime.torch_adapter import tree_map_only
from flag_gems.runtime.tracing import is_autocasting

# Lets a model's own `forward` run, while its output layer's result waits to see what is done with it.


class Postponed:
    """Stands for a tensor. A subclass takes over the one use that it can fuse; any other gets the tensor."""

    def value(self) -> Tensor:
        raise NotImplementedError

    def returned(self, wanted: bool) -> Tensor | None:
        """What the model's caller gets."""
        return self.value()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Postponed, lambda x: x.value(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_value(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: operation(other, self.value())
    return lambda self, *others: operation(self.value(), *others)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Postponed, f"__r{_name}__", _on_value(getattr(operator, _name), reflected=True))
    setattr(Postponed, f"__{_name}__", _on_value(getattr(operator, _name)))
for _name in ("getitem", "setitem", "neg", "lt", "le", "gt", "ge"):
    setattr(Postponed, f"__{_name}__", _on_value(getattr(operator, _name)))


# A language model's logits, postponed in the hope that only cross-entropy wants them.
#
# Only code that `logits_flow` has read gets one of these.

_WIDENED = Step(lambda x: x.float())
_AS_ROWS = Step(lambda x: x.view(-1, x.shape[-1]))
_TANH = Step(lambda x: x.tanh(), is_tanh=True)


@dataclass
class Projection:
    """One call of the output layer."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    chunked: bool
    """Whether the loss should do without the logits."""
    weighs_speed: bool
    """Whether the loss's matmuls follow `policy="auto"` though nothing is enabled."""
    on_read: Callable[[], None]
    on_loss: Callable[[], None]
    up: Tensor | None = None
    """An adapter's second matrix."""
    owns_weight: bool = False
    """Whether the weight is a copy, which no optimizer will change."""
    sweep: Callable[..., Any] = sweep
    made: dict[tuple[Step, ...], Tensor] = field(default_factory=dict)
    """The logits after some steps. They are lazy once there is a `source`."""
    source: Source | None = None

    @property
    def operands(self) -> Operands:
        return self.hidden, self.weight, self.bias, self.up

    def with_adapter(self, adapter: "Projection", scale: float) -> "Projection":
        # Zeros keep the rows aligned to 16 bytes, whatever the rank.
        padding, dtype = (0, -adapter.weight.shape[1] % 8), self.weight.dtype
        low, up = (F.pad(x.to(dtype), padding) for x in (adapter.hidden * scale, adapter.weight))
        up = up if self.up is None else torch.cat([self.up, up], 1)
        return replace(self, hidden=torch.cat([self.hidden, low], -1), up=up, made={})


@dataclass(frozen=True)
class _Derivation:
    """The logits are outer * tanh(inner * projection) if `capped`, and else inner * projection."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    """The same, as the model spelled it."""
    inner: float = 1.0
    outer: float = 1.0
    capped: bool = False


class Logits(Postponed):
    def __init__(
        self, projection: Projection, derivation: _Derivation | None = None, previous: "Logits | None" = None
    ) -> None:
        self._projection, self._previous = projection, previous
        hidden = projection.hidden
        self._derivation = derivation or _Derivation(
            (*hidden.shape[:-1], projection.weight.shape[0]), hidden.dtype
        )
        self.shape, self.dtype, self.device = (
            torch.Size(self._derivation.shape),
            self._derivation.dtype,
            hidden.device,
        )

    @property
    def is_made(self) -> bool:
        return bool(self._projection.made) and self._projection.source is None

    def value(self) -> Tensor:
        logits = self._tensor()
        return logits if self._projection.source is None else logits.clone()

    def returned(self, wanted: bool) -> Tensor | None:
        """Unless they are `wanted`, logits that were never made stay so."""
        projection = self._projection
        if projection.chunked and not (wanted or self.is_made):
            return None
        if projection.source is None:
            return self.value()
        projection.source.copy_operands(projection.owns_weight)
        return self._tensor()

    def _tensor(self) -> Tensor:
        projection, derivation = self._projection, self._derivation
        if derivation.steps not in projection.made:
            source = projection.source
            if self._previous is None:
                operands = projection.operands
                made = Project.apply(source, *operands) if source else F.linear(*as_one_layer(operands))
            elif source:
                made = Apply.apply(self._previous._tensor(), source, derivation.steps, self.shape, self.dtype)
            else:
                made = derivation.steps[-1].apply(self._previous._tensor())
            projection.made[derivation.steps] = made
        return projection.made[derivation.steps]

    def _then(self, step: Step, **changes: Any) -> "Logits":
        derivation = replace(self._derivation, steps=(*self._derivation.steps, step), **changes)
        return Logits(self._projection, derivation, self)

    def _scaled(self, scale: Callable[[Tensor], Tensor], factor: Any, inverse: bool = False) -> Any:
        if self.is_made or not (isinstance(factor, int | float) and 0 < factor < math.inf):
            return scale(self.value())
        side = "outer" if self._derivation.capped else "inner"
        total = getattr(self._derivation, side) * (1 / factor if inverse else factor)
        return self._then(Step(scale, is_scaling=True), **{side: total})

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(lambda x: x * factor, factor)

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(lambda x: x / divisor, divisor, inverse=True)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Logits) and self._takes_as_an_adapter(other):
            return Logits(self._projection.with_adapter(other._projection, other._derivation.inner))
        return self.value() + other

    def _takes_as_an_adapter(self, other: "Logits") -> bool:
        base, adapter = self._projection, other._projection
        if (
            base.made
            or adapter.made
            or not base.chunked
            or self._derivation.steps
            or self.shape != other.shape
        ):
            return False
        is_scaled_matmul = adapter.bias is adapter.up is None and all(
            x.is_scaling for x in other._derivation.steps
        )
        # An fp32 adapter is rounded to the base's dtype, and its gradient might not fit fp16.
        return (
            is_scaled_matmul and self.dtype in (other.dtype, torch.bfloat16) and self.device == other.device
        )

    def to(self, *args: Any, **kwargs: Any) -> Any:
        stays = len(args) == 1 and isinstance(args[0], torch.dtype | torch.device)
        stays = stays and args[0] in (self.dtype, self.device) and kwargs.keys() <= {"non_blocking"}
        return self if stays else self.value().to(*args, **kwargs)

    def tanh(self) -> Any:
        return (
            self.value().tanh() if self.is_made or self._derivation.capped else self._then(_TANH, capped=True)
        )

    def float(self) -> Any:
        return self.value().float() if self.is_made else self._then(_WIDENED, dtype=torch.float32)

    def view(self, *shape: Any) -> Any:
        classes = self.shape[-1]
        if self.is_made or shape != (-1, classes):
            return self.value().view(*shape)
        return self._then(_AS_ROWS, shape=(math.prod(self.shape[:-1]), classes))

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
        projection, derivation = self._projection, self._derivation
        are_classes = (
            isinstance(target, Tensor) and target.dtype == torch.int64 and target.shape == self.shape[:1]
        )
        is_plain = size_average is None and reduce is None and weight is None and reduction in ("mean", "sum")
        if (
            self.is_made
            or len(self.shape) != 2
            or not (are_classes and is_plain and 0 <= label_smoothing <= 1)
        ):
            return None
        projection.on_loss()
        how, plain = REDUCTIONS[reduction], (ignore_index, label_smoothing + 0.0)
        options = (
            *plain,
            derivation.outer if derivation.capped else 0.0,
            0.0,
            derivation.inner * derivation.outer,
        )
        if not projection.chunked:  # The kernel widens as it reads, which saves the fp32 copy.
            logits = self
            while logits._previous is not None and logits._derivation.steps[-1] in (_WIDENED, _AS_ROWS):
                logits = logits._previous
            rows = _AS_ROWS.apply(logits.value())
            loss = cross_entropy_op(rows, target, None, how, True, *plain, 0.0, 0.0, 1.0)[0]
        elif torch.compiler.is_compiling():
            rows = projection.hidden.flatten(0, -2)
            loss = chunked_loss(rows, projection.weight, projection.bias, target, None, how, *options)
        else:
            source = projection.source = projection.source or Source(projection.operands, projection.on_read)
            call = LossCall(derivation.steps, how, options, projection.weighs_speed, projection.sweep)
            loss = Loss.apply(self._tensor(), source, call, target, *projection.operands)
        return loss if is_autocasting(projection.hidden) else loss.to(self.dtype)
