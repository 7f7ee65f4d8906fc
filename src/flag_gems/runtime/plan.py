"""A plan: the buffers and launches that compute one kind of call, as plain data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flag_gems.runtime.specs import GeneratorSpec, TensorSpec


class Decline(Exception):
    """Raised by a planner that cannot compute a call. Its message is the reason that users read."""


class Transfer(Decline):
    """The call moves data between devices. No kernel could do that, so `strict` allows it."""


class ChipLacks(Decline):
    """No planner could do better on this chip, so an audit finds no fault in it."""


class NeedsData(Decline):
    """A shape depends on the data, so no one plan serves. `host` takes the call's real arguments and
    computes it from other planned ops, reading what it must between them.
    """

    def __init__(self, host: Callable[..., Any]) -> None:
        super().__init__("its shapes depend on data")
        self.host = host


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Decline(reason)


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    """By name, in the kernel's order: specs and constants."""
    options: Mapping[str, Any]
    """For the compiler: `num_warps`, `num_stages`."""
    fills: int | None = None
    """The slot of a buffer that it alone writes, if it writes nothing else. See `reuse.py`."""


@dataclass(frozen=True)
class Resize:
    """Gives an empty `out=` argument its shape and strides."""

    tensor: TensorSpec


@dataclass(frozen=True)
class DrawSeed:
    """Fills a buffer from torch's generator, on the device, so that a replayed graph draws afresh."""

    tensor: TensorSpec
    generator: GeneratorSpec | None = None


@dataclass(frozen=True)
class BumpVersions:
    """Tells autograd that these slots were written. PyTorch leaves that to `_foreach_` kernels."""

    slots: tuple[int, ...]


Step = Launch | Resize | DrawSeed | BumpVersions


@dataclass(frozen=True)
class Choice:
    """The variant that a planner took, and those that a tuner may try in its place."""

    shape_class: str
    variant: Any
    candidates: Callable[[], Iterable[Any]]
    measured: bool = False
    """Whether the variant came from a tuning table."""


@dataclass(frozen=True)
class Plan:
    buffers: tuple[TensorSpec, ...]
    """Their slots follow those of the arguments."""
    steps: tuple[Step, ...]
    outputs: TensorSpec | tuple[TensorSpec | None, ...] | None
    flops: int
    least_bytes: int
    """Each argument and each result, moved once."""
    choice: Choice | None
    why_slower: str | None
    """Why PyTorch's kernel is expected to be faster, if the planner knows of a reason."""
    does_less: bool = False
    """Whether it plainly does less work than PyTorch would, and so needs no measurement."""
    shape_class: str = ""
    """What tuning tables know the call by."""
    first_buffer: int = 0
    """The number of slots that the arguments fill."""
    provider: str = ""
    from_pack: bool = False
    passed_over: tuple[tuple[str, str], ...] = ()
    """Each provider that was asked before, with its reason for declining."""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]
