"""Plans work on lists of tensors, many to a launch."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from flag_gems.backends import Target
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import ALIGNMENT, ScalarSpec, TensorSpec, overlap, same_elements
from flag_gems.runtime.triton_adapter.source import kernel_from_source
from flag_gems.templates.conventions import preserved_strides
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


def most_tensors(target: Target) -> int:
    """In one launch. The interpreter pays for each argument, spare ones too."""
    return 4 if target.sizes_tiles_per_call else 64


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


# Writes the kernel that hands each program to one tensor of a list. For two tensors it is:
#
# def each_scale(first_program, start0, x0, size0, start1, x1, size1, factor, BLOCK: tl.constexpr):
#     program = first_program + tl.program_id(0)
#     start = start0
#     x = x0.to(tl.int64)
#     size = size0
#     reached = program >= start1
#     start = tl.where(reached, start1, start)
#     x = tl.where(reached, x1.to(tl.int64), x)
#     size = tl.where(reached, size1, size)
#     x = tl.multiple_of(x.to(x0.dtype), 16)
#     body(program - start, x, size, factor, BLOCK)
#
# The body is compiled once. A binary search would be shorter than the chain, but given branches ptxas loads
# every argument into a register first, and spills.


class Passed(Enum):
    """How one of the body's parameters gets its value."""

    ABSENT = "None"
    CONSTANT = "a constexpr"
    SHARED = "one argument for all tensors"
    POINTER = "a pointer for each tensor"
    INTEGER = "a 64-bit integer for each tensor"
    NUMBER = "an fp32 number or a 32-bit count for each tensor"


_PICKED = {Passed.POINTER: "{}.to(tl.int64)", Passed.INTEGER: "tl.cast({}, tl.int64)", Passed.NUMBER: "{}"}


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[tuple[str, Passed], ...]
    """The body's, after the first, which is the program's number within its tensor."""
    aligned: bool

    @property
    def own(self) -> dict[str, Passed]:
        """What each tensor brings."""
        return {"start": Passed.NUMBER} | {name: how for name, how in self.parameters if how in _PICKED}

    def passed(self, wanted: Passed) -> list[str]:
        return [name for name, how in self.parameters if how is wanted]


@functools.cache
def list_kernel(body: Any, signature: Signature, arity: int) -> Any:
    """Specialised on no argument, so that one compilation serves tensors of every size."""
    variables = [f"{name}{place}" for place in range(arity) for name in signature.own]
    variables = ["first_program", *variables, *signature.passed(Passed.SHARED)]
    constants = [f"{name}: tl.constexpr" for name in signature.passed(Passed.CONSTANT)]
    lines = ["program = first_program + tl.program_id(0)", *_picking(signature, arity)]
    for name in signature.passed(Passed.POINTER):
        pointer = f"{name}.to({name}0.dtype)"
        lines += [
            f"{name} = " + (f"tl.multiple_of({pointer}, {ALIGNMENT})" if signature.aligned else pointer)
        ]
    arguments = ["None" if how is Passed.ABSENT else name for name, how in signature.parameters]
    lines += [f"body(program - start, {', '.join(arguments)})"]
    header = f"def each_{signature.name}({', '.join(variables + constants)}):"
    return kernel_from_source(
        "\n".join([header, *(f"    {line}" for line in lines), ""]), variables, body=body
    )


def _picking(signature: Signature, arity: int) -> Iterator[str]:
    def picked(name: str, place: int) -> str:
        return _PICKED[signature.own[name]].format(f"{name}{place}")

    yield from (f"{name} = {picked(name, 0)}" for name in signature.own)
    for place in range(1, arity):
        yield f"reached = program >= start{place}"
        yield from (f"{name} = tl.where(reached, {picked(name, place)}, {name})" for name in signature.own)


# Packs work on many tensors into few launches. Pointers travel as arguments, so nothing is uploaded.

_MOST_PARAMETERS = 500
"""A launch takes 512 of 8 bytes, and Triton adds a few of its own."""


@dataclass(frozen=True)
class Job:
    """The programs that one tensor needs, and by name the arguments of the function that they run."""

    programs: int
    own: Mapping[str, Any]
    shared: Mapping[str, Any]
    """Only jobs that agree on these share a launch. Names in capitals are constexprs."""


def launch_jobs(ctx: Context, name: str, body: Any, jobs: Iterable[Job], warps: int = 4) -> None:
    """Runs `body(the program's number within its job, **arguments)`. Jobs run in any order."""
    groups: dict[Any, list[Job]] = {}
    for job in jobs:
        dtypes = [value.dtype for value in job.own.values() if isinstance(value, TensorSpec)]
        groups.setdefault((_signature(name, body, job), *dtypes, *job.shared.items()), []).append(job)
    for (signature, *_), group in groups.items():
        room = _MOST_PARAMETERS - len(signature.passed(Passed.SHARED))
        arity = min(most_tensors(ctx.target), room // len(signature.own))
        kernel = list_kernel(body, signature, arity)
        for first in range(0, len(group), arity):
            _launch(ctx, kernel, group[first : first + arity], arity, warps)


def _signature(name: str, body: Any, job: Job) -> Signature:
    aligned = all(value.aligned for value in job.own.values() if isinstance(value, TensorSpec))
    return Signature(name, tuple((each, _passed(each, job)) for each in body.arg_names[1:]), aligned)


def _passed(name: str, job: Job) -> Passed:
    if name.isupper():
        return Passed.CONSTANT
    match job.own.get(name):
        case None:
            return Passed.ABSENT if job.shared.get(name) is None else Passed.SHARED
        case TensorSpec():
            return Passed.POINTER
        case ScalarSpec(kind=kind) if kind is not float:
            return Passed.INTEGER
    return Passed.NUMBER


def _launch(ctx: Context, kernel: Any, jobs: Sequence[Job], arity: int, warps: int) -> None:
    """Spare places repeat the last job, and start past the end of the grid."""
    arguments, programs = dict(jobs[0].shared), 0
    for place in range(arity):
        job = jobs[min(place, len(jobs) - 1)]
        arguments |= {f"{name}{place}": value for name, value in {"start": programs, **job.own}.items()}
        programs += job.programs if place < len(jobs) else 0
    ctx.launch(kernel, programs, warps=warps, **arguments)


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
