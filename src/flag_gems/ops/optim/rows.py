"""A row is the tensors at one position of an op's lists. Kernels walk a row as flat arrays."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flag_gems.ops.layout.formats import preserved_strides
from flag_gems.ops.mapping.planner import copy
from flag_gems.ops.optim.batching import Job, launch_jobs
from flag_gems.ops.optim.tiles import ChunkVariant
from flag_gems.runtime.context import Context
from flag_gems.runtime.overlap import overlap, same_elements
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec


@dataclass(frozen=True)
class Row:
    """Kernel arguments, by name."""

    updated: Mapping[str, TensorSpec] = field(default_factory=dict)
    """Read and written."""
    written: Mapping[str, TensorSpec] = field(default_factory=dict)
    read: Mapping[str, TensorSpec] = field(default_factory=dict)
    """These broadcast to the shape of the others."""
    own: Mapping[str, Any] = field(default_factory=dict)
    """Numbers and one-element tensors that differ from row to row."""
    shared: Mapping[str, Any] = field(default_factory=dict)

    @property
    def results(self) -> dict[str, TensorSpec]:
        return {**self.updated, **self.written}


def require_lists(first: Sequence[Any], *others: Any) -> None:
    require(first, "a list is empty")
    lengths = {len(other) for other in others if isinstance(other, list)}
    require(lengths <= {len(first)}, "the lists differ in length")


def launch_rows(ctx: Context, name: str, body: Any, rows: Sequence[Row], variant: ChunkVariant) -> None:
    """A tensor with gaps, or laid out unlike the rest of its row, goes through a copy."""
    _require_independent(ctx, rows)
    jobs: list[Job] = []
    copies: list[tuple[TensorSpec, TensorSpec]] = []
    for row in rows:
        model = next(iter(row.results.values()))
        model = model.view(model.shape, preserved_strides(model))
        arrays = {}
        for role, x in {**row.results, **row.read}.items():
            arrays[role] = (
                x if same_layout(x, model) else ctx.empty_strided(model.shape, model.strides, x.dtype)
            )
            if arrays[role] is not x and role not in row.written:
                copy(ctx, x, arrays[role])
        copies += [(arrays[role], x) for role, x in row.results.items() if arrays[role] is not x]
        for start, size in variant.pieces(model.numel):
            own = {role: x.view((size,), (1,), start) for role, x in arrays.items()}
            shared = {**row.shared, **variant.arguments}
            jobs.append(Job(variant.programs(size), {**own, **row.own, "size": size}, shared))
    launch_jobs(ctx, name, body, jobs, variant.warps)
    for staged, x in copies:
        copy(ctx, staged, x)


def same_layout(x: TensorSpec, model: TensorSpec) -> bool:
    moving = zip(x.shape, x.strides, model.strides, strict=True)
    return x.shape == model.shape and all(size == 1 or own == wanted for size, own, wanted in moving)


@dataclass(frozen=True)
class _Access:
    tensor: TensorSpec
    row: int | None
    """None for an argument that whole tiles read."""
    writes: bool

    @property
    def end(self) -> int:
        return self.tensor.start + self.tensor.span * self.tensor.dtype.itemsize

    def clashes(self, other: "_Access") -> bool:
        in_step = self.row == other.row and self.writes != other.writes
        return overlap(self.tensor, other.tensor) and not (
            in_step and same_elements(self.tensor, other.tensor)
        )


def _accesses(rows: Sequence[Row]) -> Iterator[_Access]:
    for place, row in enumerate(rows):
        yield from (_Access(x, place, writes=True) for x in row.results.values())
        yield from (_Access(x, place, writes=False) for x in row.read.values())
    others = (x for row in rows for x in (*row.own.values(), *row.shared.values()))
    yield from (_Access(x, None, writes=False) for x in dict.fromkeys(others) if isinstance(x, TensorSpec))


def _require_independent(ctx: Context, rows: Sequence[Row]) -> None:
    """Rows run at once. Sweeping each storage by address keeps views of one flat buffer from costing n^2."""
    storages: dict[int, list[_Access]] = defaultdict(list)
    for access in _accesses(rows):
        if access.writes:
            ctx.require_writable(access.tensor)
        if access.tensor.storage is not None:
            storages[access.tensor.storage].append(access)
    for accesses in storages.values():
        open_accesses: list[_Access] = []
        for access in sorted(accesses, key=lambda access: access.tensor.start):
            open_accesses = [other for other in open_accesses if other.end > access.tensor.start]
            clashes = (access.clashes(other) for other in open_accesses if access.writes or other.writes)
            require(not any(clashes), "a written tensor overlaps another argument")
            open_accesses.append(access)
