"""A tensor of the padded shape that holds only the packed rows.

Between layers, hidden states and their gradients are such tensors. So autograd, checkpoints and the model's
own code see stock's shapes, nothing is copied, and any use of a row that was not computed comes to light.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from flag_gems.fusion.transformers.lazy_tensor import LazyTensor
from flag_gems.fusion.unpadding.packing import Packing
from flag_gems.runtime.torch_adapter import disable_subclass_torch_function

aten = torch.ops.aten


class Slot(NamedTuple):
    """A result of a step on the tape."""

    step: int
    place: int


class Owner(Protocol):
    """The model's call that made a tensor."""

    def intercept(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The result of one of torch's functions, or NotImplemented if it should read its arguments."""

    def read(self, rows: "Rows") -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Rows:
    packed: Tensor
    packing: Packing
    owner: Owner | None = None
    slot: Slot | None = None
    compute: Callable[[], Tensor] | None = None
    """All rows' values. With neither this nor an owner, the other rows are zeros."""

    def read(self) -> Tensor:
        if self.compute:
            return self.compute()
        return self.owner.read(self) if self.owner else self.packing.spread(self.packed)


class Padded(LazyTensor):
    rows: Rows

    @classmethod
    def of(cls, rows: Rows) -> "Padded":
        self = cls(rows.read, rows.packing.padded_shape(rows.packed), rows.packed.dtype, rows.packed.device)
        self.rows = rows
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with disable_subclass_torch_function():
            owner = None if function.__name__ == "__get__" else _owner_among((args, kwargs))
            result = owner.intercept(function, args, kwargs) if owner else NotImplemented
            return function(*args, **kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x = args[0]
        # Autograd makes a view of an input that a function returns.
        is_alias = function is aten.detach.default or (
            function is aten.view.default and x.shape == (*args[1],)
        )
        if is_alias and is_unread(x):
            alias = cls.of(x.rows)
            alias._memory = x._memory
            return alias
        return super().__torch_dispatch__(function, types, args, kwargs)


def is_unread(x: Any) -> bool:
    """Once it has been read it may be changed in place, which its packed rows would not show."""
    return type(x) is Padded and not x.is_read


def map_tensors(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """Through tuples, lists and dicts alone. It runs for each layer, where a pytree would be slow."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, x, kind) for x in value])
    if type(value) is dict:
        return {name: map_tensors(function, x, kind) for name, x in value.items()}
    return value


def tensors_in(value: Any, kind: Any = Tensor) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, value, kind)
    return found


def _owner_among(arguments: Any) -> Owner | None:
    return next((x.rows.owner for x in tensors_in(arguments, Padded) if not x.is_read), None)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, packing: Packing, clears_fillers: bool) -> Tensor:
        ctx.packing, ctx.is_lazy = packing, type(x) is Padded
        ctx.set_materialize_grads(False)
        if is_unread(x):
            return x.rows.packed.detach()
        packed = packing.gather(x)
        return packing.clear_fillers(packed) if clears_fillers else packed

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is not None:
            grad = as_padded(grad, ctx.packing) if ctx.is_lazy else spread(grad, ctx.packing)
        return grad, None, None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, packing: Packing, make: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.packing = packing
        ctx.set_materialize_grads(False)
        return make(packed.detach())

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad if grad is None else _Pack.apply(grad, ctx.packing, True), None, None


def pack(x: Tensor, packing: Packing) -> Tensor:
    if type(x) is not Padded and not x.requires_grad:
        return packing.gather(x)
    if type(x) is not Padded and x.shape[0] < packing.kept.shape[0]:
        x = x.expand(packing.kept.shape[0], *x.shape[1:])
    return _Pack.apply(x, packing, False)


def as_padded(
    packed: Tensor, packing: Packing, owner: Owner | None = None, slot: Slot | None = None
) -> Tensor:
    return _Unpack.apply(packed, packing, lambda x: Padded.of(Rows(x, packing, owner, slot)))


def spread(packed: Tensor, packing: Packing) -> Tensor:
    """An ordinary tensor, with zeros in the rows that are not live."""
    # Autograd forbids changing a view in place that a function has returned.
    return _Unpack.apply(packed, packing, lambda x: packing.spread(x).detach())


def with_zeros(x: Padded) -> Tensor:
    return spread(pack(x, x.rows.packing), x.rows.packing)
