"""The object that planners write their host code against. It records; it runs nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import triton.language as tl

from flag_gems.backends import Target
from flag_gems.runtime.plan import Choice, DrawSeed, Launch, Resize, Step, Transfer, require
from flag_gems.runtime.specs import (
    ALIGNMENT,
    DescriptorSpec,
    DoubleBits,
    GeneratorSpec,
    ScalarSpec,
    TensorSpec,
    dense_strides,
    overlap,
    overlaps_itself,
)
from flag_gems.runtime.triton_adapter.compiler import subnormal_options
from flag_gems.runtime.triton_adapter.groups import flattened
from flag_gems.runtime.tuning import Evidence

Variant = TypeVar("Variant")

INT32_LIMIT = 2**31 - 2**21
"""Offsets below this fit in 32 bits, with room for a tile that overhangs the end."""


@dataclass(frozen=True)
class Conditions:
    """All that a plan depends on besides the call's own arguments."""

    target: Target
    tf32: bool = False
    deterministic: bool = False
    default_dtype: torch.dtype = torch.float32
    forced: Mapping[str, Any] = field(default_factory=dict)
    """Fields to impose on whichever variant has them, or with `shape_class` on that class's alone. `wide`
    imposes 64-bit indices."""
    device: torch.device | None = None
    """None when planning for a chip that is not there."""
    evidence: Evidence = field(default_factory=Evidence, compare=False)

    @property
    def on_cpu(self) -> bool:
        """A few ATen ops give other dtypes or layouts on the CPU than on every accelerator."""
        return self.device is not None and self.device.type == "cpu"


class Context:
    def __init__(self, conditions: Conditions, first_buffer: int, op: str = "") -> None:
        self.conditions = conditions
        self.target = conditions.target
        self.buffers: list[TensorSpec] = []
        self.steps: list[Step] = []
        self.choice: Choice | None = None
        self.flops = 0
        self.why_slower: str | None = None
        self.does_less = False
        self._first_buffer = first_buffer
        self._op = op
        self.redirected: dict[int, TensorSpec] = {}
        """By the order of the request, arguments to hand out in place of new buffers."""
        self.requested: list[TensorSpec] = []
        self.sizes: tuple[ScalarSpec, ...] = ()
        """If the plan must serve every call of one `Growth`, its sizes."""
        self.class_prefix = ""
        """Keeps a pack's shape classes apart from those of the op's other providers."""
        self.class_suffix = ""
        """Parts calls that can share tiles, but for which PyTorch runs different kernels."""

    def dry_run(self) -> "Context":
        """A context in which to plan the same call and throw the plan away."""
        return Context(self.conditions, self._first_buffer, self._op)

    def require_dtypes(
        self, accepted: Sequence[torch.dtype], *tensors: TensorSpec | torch.dtype | None
    ) -> None:
        for dtype in dict.fromkeys(getattr(x, "dtype", x) for x in tensors if x is not None):
            name = str(dtype).removeprefix("torch.")
            require(dtype in accepted, f"no kernel for {name}")
            require(name in self.target.dtypes, f"{self.target.name} has no {name}")

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> TensorSpec:
        return self.empty_strided(shape, dense_strides(shape, order), dtype)

    def empty_strided(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> TensorSpec:
        buffer = self.redirected.get(len(self.requested))
        if buffer is None:
            buffer = TensorSpec(tuple(shape), tuple(strides), dtype, self._first_buffer + len(self.buffers))
            self.buffers.append(buffer)
        self.requested.append(buffer)
        return buffer

    def output(
        self,
        out: TensorSpec | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> TensorSpec:
        """The caller's `out=`, resized if it is empty, or else a new buffer."""
        strides = dense_strides(shape) if strides is None else strides
        if out is None:
            return self.empty_strided(shape, strides, dtype)
        require(out.dtype == dtype, "out= has another dtype")
        require(not out.on_host, "out= is on another device")
        if out.shape != tuple(shape):
            require(not out.numel and out.storage is None, "out= has another shape")
            out = out.view(shape, strides)
            self.steps.append(Resize(out))
        return out

    def require_writable(self, written: TensorSpec, *others: TensorSpec | None) -> None:
        require(not overlaps_itself(written), "a written tensor overlaps itself")
        clashes = any(other is not None and overlap(written, other) for other in others)
        require(not clashes, "a written tensor overlaps another argument")

    def seed(self, generator: GeneratorSpec | None = None) -> TensorSpec:
        """One random int64 from `generator`, or from the device's default one."""
        seed = self.empty((1,), torch.int64)
        self.steps.append(DrawSeed(seed, generator))
        return seed

    def scalar(self, value: ScalarSpec | TensorSpec | float, kind: type = float) -> ScalarSpec | float:
        """A number or a 0-dim CPU tensor, as a kernel argument of Python type `kind`."""
        if isinstance(value, TensorSpec):
            require(value.on_host, "expected a number or a 0-dim CPU tensor")
            return ScalarSpec(value.slot, kind)
        require(isinstance(value, ScalarSpec | int | float), "a scalar is not a real number")
        return value.to(kind) if isinstance(value, ScalarSpec) else kind(value)

    def number(self, value: ScalarSpec | TensorSpec | float, dtype: torch.dtype) -> ScalarSpec | float:
        """As `scalar`, with all the bits that `dtype` needs. Kernels read it with `tile.kernels.number`."""
        if dtype == torch.float64:
            return self.scalar(value, DoubleBits)
        if dtype == torch.bool:
            truth = self.scalar(value, bool)
            return truth if isinstance(truth, ScalarSpec) else int(truth)
        return self.scalar(value, float if dtype.is_floating_point else int)

    def descriptor(self, tensor: TensorSpec, block: Sequence[int], ragged: bool = False) -> DescriptorSpec:
        # A dimension of one element may have any stride in torch, but not in a descriptor.
        step = ALIGNMENT // tensor.dtype.itemsize
        spare = -(-tensor.span // step) * step
        outer = zip(tensor.shape[:-1], tensor.strides[:-1], strict=True)
        strides = [spare if size == 1 else stride for size, stride in outer]
        return DescriptorSpec(tensor.view(tensor.shape, [*strides, 1]), tuple(block), ragged)

    def index_type(self, *tensors: TensorSpec | None) -> tl.dtype:
        """The narrowest integer that holds every offset."""
        reach = max(max(tensor.span, *tensor.shape, 0) for tensor in tensors if tensor is not None)
        return tl.int64 if reach >= INT32_LIMIT or self.conditions.forced.get("wide") else tl.int32

    def dot_precision(self, dtype: torch.dtype, exact: str = "ieee") -> str:
        """`tl.dot`'s `input_precision` under torch's TF32 setting; `exact` is preferred when it is off."""
        wanted = ("tf32", "hf32", exact) if self.conditions.tf32 else (exact,)
        offered = self.target.dot_precisions if dtype == torch.float32 else ()
        return next((name for name in wanted if name in offered), "ieee")

    def choose(
        self, shape_class: str, default: Variant, candidates: Callable[[], Iterable[Variant]]
    ) -> Variant:
        """Picks the variant, a frozen dataclass. Every candidate must be right for this call."""
        plain_class = self.class_prefix + shape_class
        shape_class = plain_class + self.class_suffix
        for name in () if self.conditions.forced else dict.fromkeys((shape_class, plain_class)):
            for entry in self.conditions.evidence.entries(self.target, self._op, name):
                # A class spans many calls, and the best variant for one may be wrong for another.
                if (measured := entry.match(candidates())) is not None:
                    self.choice = Choice(shape_class, measured, candidates, measured=True)
                    return measured
        variant: Any = default
        forced = {name: value for name, value in self.conditions.forced.items() if hasattr(variant, name)}
        if self.conditions.forced.get("shape_class", shape_class) != shape_class:
            forced = {}
        self.choice = Choice(shape_class, replace(variant, **forced) if forced else variant, candidates)
        return self.choice.variant

    def launch(
        self,
        kernel: Any,
        programs: int,
        *,
        warps: int = 4,
        stages: int = 1,
        checks_indices: bool = False,
        contracts: bool = True,
        flushes: bool = False,
        fills: TensorSpec | None = None,
        **arguments: Any,
    ) -> None:
        """Records a launch on a grid of one dimension.

        A kernel with a `first_program` parameter is launched in pieces where the chip's grid is too small.
        One that only `fills` a buffer is skipped where that is at hand from an earlier call.
        `checks_indices` makes its `tl.device_assert`s live, to report a bad index as PyTorch does.
        `contracts` lets the compiler turn a product and a sum into one instruction, which rounds once.
        `flushes` lets the math library take subnormals for zero.
        """
        arguments = flattened(arguments)
        if any(isinstance(value, TensorSpec) and value.on_host for value in arguments.values()):
            raise Transfer("tensors are on different devices")
        options: dict[str, Any] = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": contracts}
        if kernel.fn.__module__.startswith("flag_gems.") and not flushes:
            options |= subnormal_options(self.target)
        if checks_indices:
            options |= {"debug": True, "sanitize_overflow": False}
        limit = self.target.max_programs
        require(programs <= limit or "first_program" in kernel.arg_names, "the grid is too large")
        for first in range(0, programs, limit):
            values = {**arguments, "first_program": first}
            ordered = {name: values[name] for name in kernel.arg_names}
            self.steps.append(
                Launch(kernel, min(limit, programs - first), ordered, options, fills.slot if fills else None)
            )


def strided(name: str, tensor: TensorSpec | None, *dims: str) -> dict[str, Any]:
    """Kernel arguments for a tensor: `strided("x", x, "row", "col")` gives `x`, `x_row` and `x_col`."""
    strides = [None] * len(dims) if tensor is None else tensor.expand(tensor.shape).strides
    return {name: tensor} | {f"{name}_{dim}": stride for dim, stride in zip(dims, strides, strict=False)}
