"""Plans work on lists of tensors, many to a launch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec, overlap, same_elements
from flag_gems.templates.conventions import preserved_strides
from flag_gems.templates.jobs import Job, launch_jobs
from flag_gems.templates.mapping import copy
from flag_gems.templates.sizes import ceil_div, power_of_two

# Chooses how much of a list one program, and one launch, takes.


@dataclass(frozen=True)
class ChunkVariant:
    """A program walks one chunk of one tensor: whole blocks unmasked, then what is left in masked tails."""

    block: int
    tail: int
    blocks: int
    """In a chunk."""
    warps: int = 4
    longest: int = 2**30
    """A longer tensor is cut into pieces, so that every index has 32 bits."""

    def programs(self, size: int) -> int:
        return ceil_div(size, self.block * self.blocks)

    def pieces(self, size: int) -> Iterator[tuple[int, int]]:
        """The start and the length of each."""
        return ((start, min(self.longest, size - start)) for start in range(0, size, self.longest))

    @property
    def arguments(self) -> dict[str, Any]:
        return {"blocks": self.blocks, "BLOCK": self.block, "TAIL": self.tail}


def choose_variant(ctx: Context, tensors: Sequence[TensorSpec], vectors: int = 2) -> ChunkVariant:
    """Each thread moves `vectors` times 16 bytes of each of its tensors at once."""
    target, sizes = ctx.target, [x.numel for x in tensors]
    itemsize = max(x.dtype.itemsize for x in tensors)
    if target.sizes_tiles_per_call:
        block = tail = power_of_two(max(sizes), most=target.max_block)
    elif target.has_vector_buffer:
        block = tail = target.max_block * vectors // max(4, itemsize)
    else:
        threads = 4 * target.warp_size
        block, tail = threads * vectors * 16 // max(2, itemsize), threads
    # Longer chunks share the cost of finding the tensor, but must leave many programs for each processor.
    blocks = sum(sizes) // (block * target.processors * 64)
    default = ChunkVariant(block, tail, power_of_two(blocks, 4, 256 if target.has_vector_buffer else 16))
    shape_class = f"{itemsize * 8}bit tensors{power_of_two(len(sizes))} elements{power_of_two(sum(sizes))}"
    return ctx.choose(shape_class, default, lambda: _candidates(default))


def _candidates(default: ChunkVariant) -> Iterator[ChunkVariant]:
    for blocks in dict.fromkeys((default.blocks, 4, 32)):
        yield replace(default, blocks=blocks)
        yield replace(default, blocks=blocks, block=default.block * 2)
        yield replace(default, blocks=blocks, block=default.block * 2, warps=8)


# A row is the tensors at one position of an op's lists. Kernels walk a row as flat arrays.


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
