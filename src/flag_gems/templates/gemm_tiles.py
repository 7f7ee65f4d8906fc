"""Chooses a GEMM's tile, schedule and split."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from flag_gems.backends import Target
from flag_gems.templates.sizes import SMALLEST_DOT, ceil_div, gather_cost, power_of_two


@dataclass(frozen=True)
class GemmVariant:
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int
    splits: int = 1
    tma: bool = False
    persistent: bool = False
    halve_store: bool = False
    group: int = 8
    repacks: bool = False
    """Whether operands whose rows are not aligned are first copied to rows that are."""


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    matrix_units: bool
    """False for IEEE fp32, which runs on the ordinary multipliers."""
    layout: str
    """Of a and b: "n" for contiguous rows, "t" for contiguous columns, "s" for neither."""
    vectorised: bool
    """Whether Triton can tell that rows of a and b may be read 16 bytes at a time."""
    describable: bool
    loads_tile: bool
    """Whether the epilogue reads a whole tile, which passes through shared memory."""
    gathers: bool
    """Whether the elements of a row of the result, or of what the epilogue reads, are not adjacent."""
    widens: bool = False
    """Whether half types give an fp32 result, or have a tile of fp32 added."""
    plain: bool = False
    """fp64 and integers, which `tl.dot` does not take on every chip."""
    variation: str = ""
    """Its name, where a variation changes the main loop or the finish."""
    gated: bool = False
    """Whether a second b is multiplied too."""
    two_sums: bool = False
    """Whether the main loop holds two tiles of sums."""
    longest_side: int = 2**31
    unsplit: bool = False
    """Whether `finish` must see the main loop's own tiles."""
    repacked_reads: int = 0
    """If operands may be repacked, how many small tiles would read the one that is read least."""
    whole_lines: bool = True
    """Whether each row of the result starts and ends at a multiple of 16 bytes."""

    @property
    def shape_class(self) -> str:
        arithmetic = f"{self.itemsize * 8}bit" if self.matrix_units else "ieee"
        arithmetic = f"plain{self.itemsize * 8}" if self.plain else arithmetic
        sizes = f"b{power_of_two(self.batch)} m{power_of_two(self.m, SMALLEST_DOT)}"
        sizes += f" n{_rounded(self.n)} k{_rounded(self.k)}"
        flags = " tma" * self.describable + " addend" * self.loads_tile + " gathered" * self.gathers
        flags += " unaligned" * (not self.vectorised) + " widened" * self.widens
        # One unaligned matrix of the three is enough to put cuBLAS on far slower kernels.
        flags += " unaligned-result" * (self.describable and not (self.whole_lines or self.gathers))
        return f"{self.variation} {arithmetic} {self.layout}{flags} {sizes}".lstrip()


def _rounded(size: int) -> int:
    """Up to a quarter of an octave: weights have few sizes, and neighbouring ones tune differently."""
    step = max(power_of_two(size) // 8, SMALLEST_DOT)
    return ceil_div(size, step) * step


FEW_ROWS = 64
_BYTE_DEPTH = 128
"""The longest step through k for 8-bit operands: one row of the matrix units' shared-memory layout."""

# Tiles for 16-bit types, each with its speed relative to the first when the chip is full. The Hopper tiles
# are those that Triton's and Inductor's authors publish, and on an H100 the first won at every large shape.
# The speeds are estimates from operand reuse, and the other rows are cautious guesses.
_TILES = {
    "hopper": {
        GemmVariant(128, 256, 64, 3, 8): 1.0,
        GemmVariant(128, 128, 64, 5, 4): 0.87,
        GemmVariant(64, 128, 128, 4, 4): 0.66,
        GemmVariant(64, 64, 128, 4, 4): 0.45,
    },
    "ampere": {
        GemmVariant(128, 256, 32, 4, 8): 1.0,
        GemmVariant(128, 128, 32, 4, 4): 0.92,
        GemmVariant(64, 128, 64, 4, 4): 0.72,
        GemmVariant(64, 64, 64, 4, 4): 0.55,
    },
    "compact": {
        GemmVariant(128, 128, 32, 3, 4): 1.0,
        GemmVariant(64, 128, 32, 3, 4): 0.8,
        GemmVariant(64, 64, 32, 3, 4): 0.6,
    },
    "cube": {GemmVariant(128, 128, 128, 2, 4): 1.0, GemmVariant(64, 64, 128, 2, 4): 0.6},
}
_FP32_TILES = {GemmVariant(128, 128, 32, 3, 8): 1.0, GemmVariant(64, 64, 32, 3, 4): 0.6}
_IEEE_TILES = {GemmVariant(128, 64, 16, 3, 8): 1.0, GemmVariant(32, 64, 16, 3, 4): 0.6}

# Costs in units of one step through k at full speed on one element of a tile.
_EPILOGUE_DEPTH = 128
_PARTIAL_DEPTH = 900  # Writing and reading back an fp32 element.
_SECOND_LAUNCH = 128 * 256 * 256
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64)
_LEAST_STEPS, _MOST_STAGES = 4, 8
_READS_THAT_REPAY_A_COPY = 4
"""The copy reads an operand by single elements once, writes it, and leaves a wide read to make."""
_SHORT_K = 4096


def default_variant(problem: Problem, target: Target) -> GemmVariant:
    if problem.plain:
        return GemmVariant(*plain_tile(problem.m, problem.n, problem.k, target), stages=1, warps=4)
    if target.sizes_tiles_per_call:
        side = min(512, problem.longest_side)
        m, n, k = (power_of_two(size, SMALLEST_DOT, side) for size in (problem.m, problem.n, problem.k))
        return GemmVariant(m, n, k, stages=1, warps=4)
    if problem.repacked_reads >= _READS_THAT_REPAY_A_COPY:
        return replace(default_variant(repacked(problem, target), target), repacks=True)
    if problem.m <= FEW_ROWS:
        return _timed_on_hopper(_few_rows(problem, target, block_n=64), problem, target)
    costs = {
        variant: _cost(variant, speed, problem, target)
        for tile, speed in _tiles(problem, target).items()
        for variant in _splits(_fitted(tile, problem, target), problem, target)
    }
    return _timed_on_hopper(min(costs, key=costs.__getitem__), problem, target)


def _timed_on_hopper(variant: GemmVariant, problem: Problem, target: Target) -> GemmVariant:
    """What `flaggems tune` found on an H100, where each rule gains up to 12%."""
    if not (target.is_hopper and problem.describable):
        return variant
    if problem.itemsize == 1 and problem.two_sums and variant.tma:
        return replace(variant, group=16)
    only_stores = problem.whole_lines and not (problem.loads_tile or problem.widens)
    is_wide = variant.persistent and variant.block_n == 256 and only_stores
    deeper = replace(variant, stages=4, halve_store=True)  # Half a staging buffer leaves room for a stage.
    if problem.itemsize == 1 and is_wide:
        return deeper
    if problem.itemsize != 2 or problem.variation or problem.unsplit or problem.k > _SHORT_K:
        return variant
    if problem.m <= 32 and variant.splits > 1:  # Narrower tiles fill the chip with half the splits.
        return _few_rows(problem, target, block_n=32)
    return deeper if is_wide and units(variant, problem) <= 4 * target.processors else variant


def candidates(problem: Problem, target: Target) -> Iterator[GemmVariant]:
    default = default_variant(problem, target)
    yield default
    if problem.repacked_reads:
        yield from candidates(replace(problem, repacked_reads=0), target)
        yield from (replace(x, repacks=True) for x in candidates(repacked(problem, target), target))
    elif problem.plain or target.sizes_tiles_per_call:
        yield replace(default, splits=1 if problem.unsplit else 2)
    elif problem.m <= FEW_ROWS:
        for block_n in (32, 64, 128):
            yield from _splits(_few_rows(problem, target, block_n), problem, target)
        yield from _deep_and_unsplit(default, problem, target)
    else:
        for tile in _tiles(problem, target):
            variant = _fitted(tile, problem, target)
            yield from _splits(variant, problem, target)
            yield replace(variant, group=16)
            yield replace(variant, persistent=not variant.persistent)
            if variant.tma and variant.block_n == 256:
                yield replace(variant, block_m=256, block_n=128)
                yield replace(variant, stages=4, halve_store=True)
        yield from _for_epilogues(default, problem, target)


def _deep_and_unsplit(default: GemmVariant, problem: Problem, target: Target) -> Iterator[GemmVariant]:
    """In place of a split and its second launch: narrow tiles, with as many loads in flight as fit."""
    if default.splits > 1 and problem.itemsize == 2 and problem.vectorised and target.has_async_copy:
        for block_n in (16, 32):
            tile = replace(_few_rows(problem, target, block_n), splits=1, stages=_MOST_STAGES)
            yield _fitted(tile, problem, target)


def _for_epilogues(default: GemmVariant, problem: Problem, target: Target) -> Iterator[GemmVariant]:
    if not (target.is_hopper and default.tma and problem.variation and problem.itemsize == 2):
        return
    if problem.gated:
        yield _fitted(replace(default, stages=default.stages + 1), problem, target)
        if not (problem.widens or problem.loads_tile):
            yield GemmVariant(128, 256, 64, 4, 8, tma=True, persistent=True, halve_store=True)
    elif problem.loads_tile and problem.longest_side >= 128:
        # Two programs share a multiprocessor, so that one multiplies while the other finishes its tile.
        yield GemmVariant(128, 128, 64, 3, 4, tma=True, halve_store=True)


def takes_turns(variant: GemmVariant, problem: Problem) -> bool:
    """Whether a gated matmul makes its two tiles one after the other."""
    is_persistent = variant.persistent and variant.tma
    return problem.gated and is_persistent and problem.itemsize == 2 and not problem.widens


def repacked(problem: Problem, target: Target) -> Problem:
    layout = problem.layout.replace("s", "n")
    if problem.loads_tile or problem.variation:  # What the epilogue moves may still be unaligned.
        problem = replace(problem, longest_side=min(problem.longest_side, 64))
    return replace(problem, layout=layout, vectorised=True, describable=target.descriptors, repacked_reads=0)


def why_slower(problem: Problem, target: Target) -> str | None:
    if problem.plain:
        return "fp64 and integers do not use the matrix units"
    if not problem.matrix_units:
        return "fp32 without TF32 has no matrix units to use"
    if _transposes_tf32(problem, target):
        return "this chip's matrix units take TF32 only along k, so a tile must be transposed first"
    return None


def _transposes_tf32(problem: Problem, target: Target) -> bool:
    tf32 = problem.itemsize == 4 and problem.matrix_units
    return tf32 and target.has_warpgroups and problem.m > FEW_ROWS and problem.layout != "nt"


def plain_tile(m: int, n: int, k: int, target: Target) -> tuple[int, int, int]:
    """Without `tl.dot`, all the terms of a step are held at once."""
    side, depth = (64, 64) if target.sizes_tiles_per_call else (32, 4)
    return power_of_two(m, 2, side), power_of_two(n, 2, side), power_of_two(k, 2, depth)


def _tiles(problem: Problem, target: Target) -> dict[GemmVariant, float]:
    # Where a tile is finished in a vector buffer, a hook's temporaries take room as a second tile would.
    narrow = problem.two_sums or (target.has_vector_buffer and bool(problem.variation))

    def adapted(tile: GemmVariant) -> GemmVariant:
        """To take as many registers, and as many bytes of a step, as it does in a plain 16-bit matmul."""
        block_k = min(2 * tile.block_k, _BYTE_DEPTH) if problem.itemsize == 1 else tile.block_k
        return replace(tile, block_n=tile.block_n // (1 + narrow), block_k=block_k)

    tiles = {adapted(tile): speed for tile, speed in _usual_tiles(problem, target).items()}
    return {tile: speed for tile, speed in tiles.items() if tile.block_n <= problem.longest_side}


def _usual_tiles(problem: Problem, target: Target) -> dict[GemmVariant, float]:
    if _cramped(problem, target):
        return {GemmVariant(32, 32, 32, 2, 4): 1.0}
    if problem.itemsize == 4:
        return _FP32_TILES if problem.matrix_units else _IEEE_TILES
    if not (problem.describable or problem.vectorised):
        # Loads of single elements need an address each, which only a small tile has registers for.
        return {GemmVariant(64, 64, 32, 3, 4): 1.0}
    if target.descriptors and not problem.describable:
        return _TILES["ampere"]
    return _TILES[target.tiles]


def _cramped(problem: Problem, target: Target) -> bool:
    return gather_cost(target) > 1 and (problem.gathers or "s" in problem.layout)


def stage_bytes(tile: GemmVariant, problem: Problem) -> int:
    weights = 1 + (problem.gated and not takes_turns(tile, problem))
    return (tile.block_m + tile.block_n * weights) * tile.block_k * problem.itemsize


def _fitted(tile: GemmVariant, problem: Problem, target: Target) -> GemmVariant:
    """The tile with the target's schedule, and as many of its stages as there is memory for."""
    stages = max(1, min(tile.stages, target.shared_memory // stage_bytes(tile, problem)))
    tma = problem.describable and problem.matrix_units and problem.m > FEW_ROWS
    if problem.vectorised and not tma and _transposes_tf32(problem, target):
        stages = 1  # A pipeline would transpose as it copies, four bytes at a time.
    has_room = not (problem.widens and (problem.loads_tile or problem.itemsize == 1))
    # In a flattened loop with two matmuls, ptxas waits after every matrix instruction.
    persistent = (tma and has_room and not problem.gated) or target.has_vector_buffer
    return replace(
        tile, stages=stages, tma=tma, persistent=persistent, halve_store=tma and problem.loads_tile
    )


def _few_rows(problem: Problem, target: Target, block_n: int) -> GemmVariant:
    """Reading b is all the cost, so split k until every multiprocessor has a share of it."""
    block_k = 16 if not problem.matrix_units else 256 // problem.itemsize
    if not problem.vectorised:
        block_k = min(block_k, 32)
    stages = 5 if problem.m <= 32 else 3  # Few enough that two programs share a multiprocessor.
    tile = GemmVariant(power_of_two(problem.m, SMALLEST_DOT), block_n, block_k, stages, 4)
    if problem.gated:
        tile = replace(tile, block_n=block_n // 2)
    if problem.itemsize == 1:
        # Hopper has no 8-bit float instruction for fewer rows.
        block_m = FEW_ROWS if target.descriptors else tile.block_m
        tile = replace(tile, block_m=block_m, block_k=min(block_k, _BYTE_DEPTH))
    if _cramped(problem, target):
        tile = replace(tile, block_m=min(tile.block_m, 32), block_n=32, block_k=32)
    for variant in _splits(_fitted(tile, problem, target), problem, target):
        if units(variant, problem) >= target.processors * 3 // 4:
            break
    return variant


def _splits(tile: GemmVariant, problem: Problem, target: Target) -> Iterator[GemmVariant]:
    for splits in _SPLITS:
        # An fp32 part is staged in the pipeline's memory, which a persistent program never gives up.
        variant = replace(tile, splits=splits, persistent=tile.persistent and not (tile.tma and splits > 1))
        too_short = problem.k < splits * _LEAST_STEPS * tile.block_k
        if splits > 1 and (problem.unsplit or too_short or units(variant, problem) > 4 * target.processors):
            return
        yield variant


def units(variant: GemmVariant, problem: Problem) -> int:
    tiles = ceil_div(problem.m, variant.block_m) * ceil_div(problem.n, variant.block_n)
    return problem.batch * tiles * variant.splits


def _cost(variant: GemmVariant, speed: float, problem: Problem, target: Target) -> float:
    """The time of the busiest multiprocessor: a nearly empty last wave costs as much as a full one."""
    count = units(variant, problem)
    area = variant.block_m * variant.block_n
    depth = ceil_div(problem.k, variant.block_k * variant.splits) * variant.block_k
    cost = ceil_div(count, target.processors) * area * (depth / speed + _EPILOGUE_DEPTH)
    if variant.splits > 1:
        cost += _SECOND_LAUNCH + count * area * _PARTIAL_DEPTH / target.processors
    return cost
