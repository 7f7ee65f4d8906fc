"""Plans c = epilogue(a @ b) on the GEMM kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import ALIGNMENT, DescriptorSpec, ScalarSpec, TensorSpec, describable
from flag_gems.runtime.triton_adapter.source import bind_hooks
from flag_gems.templates import gemm_kernels, gemm_tiles
from flag_gems.templates.sizes import ceil_div, math_dtype, power_of_two

_DIMS = ("batch", "row", "col")
PLAIN_PRECISIONS = {torch.float64: "fp64", torch.int64: "int64"}
_VECTOR, _PADDED_TILE = 16, 2048
_SUMMED_AT_ONCE, _PARTS_A_PROGRAM = range(8, 65), 4096
_LEAST_REPACKED_MULTIPLY_ADDS, _MOST_REPACKED_BYTES = 2**28, 2**30
HOOK_ARGUMENTS = tuple(f"arg{place}" for place in range(8))


@dataclass(frozen=True)
class Epilogue:
    """A function with the signature of `gemm_kernels.epilogue`, and what to pass it."""

    function: Any = field(default_factory=lambda: gemm_kernels.epilogue)
    extra: TensorSpec | None = None
    """Of c's shape, broadcast as need be."""
    alpha: TensorSpec | ScalarSpec | float | None = None
    beta: TensorSpec | ScalarSpec | float | None = None

    def bind(self, kernel: Any, **others: Any) -> Any:
        hooks = others if self.function is gemm_kernels.epilogue else {"epilogue": self.function, **others}
        return bind_hooks(kernel, **hooks) if hooks else kernel

    @property
    def arguments(self) -> dict[str, Any]:
        extra = strided("extra", self.extra, *_DIMS)
        return {**extra, "extra_row": extra["extra_row"] or None, "alpha": self.alpha, "beta": self.beta}


@dataclass(frozen=True)
class Variation:
    """How a matmul departs from the plain one, beyond its epilogue."""

    name: str = ""
    """Keeps its shape classes apart."""
    hooks: Mapping[str, Any] = field(default_factory=dict)
    """Functions to stand for `gemm_kernels.add_step` and `gemm_kernels.finish`."""
    values: tuple[Any, ...] = ()
    """What they are passed."""
    up: TensorSpec | None = None
    """A second b, with the same shape and strides."""
    precision: str | None = None
    """Of `gemm_kernels`, for 8-bit operands."""
    two_sums: bool = False
    """Whether a step's sum is held apart before it is added."""
    moves_tile: bool = False
    """Whether `finish` loads or stores a whole tile."""
    moves_fp32: bool = False
    """Whether that tile is of fp32."""
    unsplit: bool = False
    """Whether `finish` must see the main loop's own tiles."""
    adds: bool = False
    """Whether c gets the result added. Each element is added to once, so every run gives the same bits."""
    longest_side: int = 2**31
    config: Mapping[str, Any] | None = None
    """Fields to impose on the heuristic's variant. If given, no tuning table applies."""

    @property
    def arguments(self) -> dict[str, Any]:
        return dict.fromkeys(HOOK_ARGUMENTS) | dict(zip(HOOK_ARGUMENTS, self.values, strict=False))

    @property
    def tensors(self) -> list[TensorSpec]:
        return [value for value in (*self.values, self.up) if isinstance(value, TensorSpec)]


_PLAIN = Variation()


def multiply(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    epilogue: Epilogue,
    variation: Variation = _PLAIN,
) -> None:
    """For a of (batch, m, k), b of (batch, k, n) and c of (batch, m, n), with any strides."""
    if not c.numel:
        return
    problem, variant = chosen_variant(ctx, a, b, c, epilogue, variation)
    ctx.flops += 2 * c.numel * problem.k * (1 + problem.gated)
    if variant.repacks:
        require(problem.repacked_reads, "these operands are not repacked")
        # Without TMA, only what Triton can tell to be aligned is read in vectors.
        copied = [not (describable(_stored(x)) if variant.tma else _vectorised(x)) for x in (a, b)]
        a, b = (_repacked(ctx, x) if is_copied else x for x, is_copied in zip((a, b), copied, strict=True))
        problem = gemm_tiles.repacked(problem, ctx.target)
    require(variant.splits == 1 or not problem.unsplit, "this matmul cannot split k")
    require(problem.describable or not variant.tma, "TMA cannot address the operands")
    ctx.why_slower = gemm_tiles.why_slower(problem, ctx.target) or ctx.why_slower
    if variant.splits == 1:
        _launch_tiles(ctx, a, b, c, epilogue, problem, variant, variation)
    else:
        dtype = torch.int32 if variation.precision == "int8" else sum_dtype(a.dtype)
        parts = ctx.empty((problem.batch * variant.splits, problem.m, problem.n), dtype)
        hooks = {name: hook for name, hook in variation.hooks.items() if name != "finish"}
        _launch_tiles(
            ctx, a, b, parts, Epilogue(), problem, variant, replace(variation, hooks=hooks, adds=False)
        )
        _launch_sum(ctx, parts, c, epilogue, variation)


def chosen_variant(
    ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, epilogue: Epilogue, variation: Variation
) -> tuple[gemm_tiles.Problem, gemm_tiles.GemmVariant]:
    problem = varied(describe_problem(ctx, a, b, c, epilogue), variation)
    problem = replace(problem, repacked_reads=_repacked_reads(ctx, problem, a, b))
    return problem, _choose(ctx, problem, variation.config)


def plan_persistent(
    ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, addend: TensorSpec | None, variation: Variation
) -> dict[str, Any]:
    """For another kernel with `gemm`'s persistent loop over TMA tiles: the arguments to launch it with.

    It gets the tile that the plain matmul was timed with, and `scale_and_add`'s arguments for `addend`.
    """
    epilogue = Epilogue(extra=addend and addend.expand(c.shape))
    problem = varied(describe_problem(ctx, a, b, c, epilogue), variation)
    require(is_persistent(problem), "TMA cannot address the operands, or they have few rows")
    whole = replace(problem, unsplit=True)
    default = gemm_tiles.default_variant(problem, ctx.target)
    default = default if default.splits == 1 else gemm_tiles.default_variant(whole, ctx.target)
    variant = ctx.choose(
        problem.shape_class,
        default,
        lambda: (default, *(x for x in gemm_tiles.candidates(whole, ctx.target) if x.persistent)),
    )
    require(variant.tma and variant.splits == 1, "this matmul has only a persistent form")
    ctx.flops += 2 * c.numel * problem.k
    return _tile_arguments(ctx, a, b, c, epilogue, problem, variant, variation)


def has_tma(ctx: Context) -> bool:
    """Unless the portable form is forced."""
    return ctx.target.descriptors and ctx.conditions.forced.get("tma", True)


def is_persistent(problem: gemm_tiles.Problem) -> bool:
    return problem.describable and problem.m > gemm_tiles.FEW_ROWS and not problem.widens


def varied(problem: gemm_tiles.Problem, variation: Variation) -> gemm_tiles.Problem:
    if variation.precision:
        problem = replace(problem, matrix_units=True, plain=False)
    if up := variation.up:
        vectorised, described = problem.vectorised and up.aligned, problem.describable and up.aligned
        problem = replace(problem, gated=True, vectorised=vectorised, describable=described)
    return replace(
        problem,
        variation=variation.name,
        two_sums=variation.two_sums or problem.gated,
        loads_tile=problem.loads_tile or variation.moves_tile,
        widens=problem.widens or (variation.moves_fp32 and problem.itemsize < 4),
        unsplit=variation.unsplit or variation.adds or problem.gated,
        longest_side=variation.longest_side,
    )


def _is_narrow(ctx: Context, problem: gemm_tiles.Problem, x: TensorSpec) -> bool:
    uses_tma = ctx.target.descriptors and problem.m > gemm_tiles.FEW_ROWS
    return not (describable(_stored(x)) if uses_tma else _vectorised(x))


def _repacked_reads(ctx: Context, problem: gemm_tiles.Problem, a: TensorSpec, b: TensorSpec) -> int:
    narrow = {x: readers for x, readers in ((a, problem.n), (b, problem.m)) if _is_narrow(ctx, problem, x)}
    is_large = problem.batch * problem.m * problem.n * problem.k >= _LEAST_REPACKED_MULTIPLY_ADDS
    can_repack = (
        problem.itemsize == 2 and problem.matrix_units and not problem.gated and ctx.target.has_threads
    )
    if not (narrow and can_repack and (is_large or ctx.conditions.forced.get("repacks"))):
        return 0
    return ceil_div(min(narrow.values()), 64) if max(x.nbytes for x in narrow) <= _MOST_REPACKED_BYTES else 0


def _repacked(ctx: Context, x: TensorSpec) -> TensorSpec:
    """The same matrices, with each row padded by zeros to whole vectors."""
    source = _stored(x)
    batch, rows, cols = source.shape
    padded = ctx.empty((batch, rows, ceil_div(cols, _VECTOR) * _VECTOR), x.dtype)
    width = power_of_two(cols, _VECTOR, 256)
    ctx.launch(
        gemm_kernels.pad_rows,
        batch * ceil_div(rows, _PADDED_TILE // width) * ceil_div(cols, width),
        **strided("x", source, *_DIMS),
        **strided("padded", padded, "batch"),
        rows=rows,
        cols=cols,
        padded_cols=padded.shape[2],
        ROWS=_PADDED_TILE // width,
        COLS=width,
        INDEX=ctx.index_type(source, padded),
    )
    copy = padded.narrow(2, 0, cols)
    return (copy.transpose(1, 2) if _layout(x) == "t" else copy).expand(x.shape)


def _choose(
    ctx: Context, problem: gemm_tiles.Problem, config: Mapping[str, Any] | None
) -> gemm_tiles.GemmVariant:
    default = gemm_tiles.default_variant(problem, ctx.target)
    if config is None:
        return ctx.choose(problem.shape_class, default, lambda: gemm_tiles.candidates(problem, ctx.target))
    variant = replace(default, **config)
    # A lower bound, since some chips keep one stage in registers. The compiler has the last word.
    needed, limit = (
        gemm_tiles.stage_bytes(variant, problem) * max(variant.stages - 1, 1),
        ctx.target.shared_memory,
    )
    require(
        needed <= limit,
        f"a tile of {variant.block_m} x {variant.block_n} x {variant.block_k} in {variant.stages} stages "
        f"does not fit: it needs at least {needed} bytes of shared memory, and {ctx.target.name} has {limit}",
    )
    return variant


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return math_dtype(dtype) if dtype.is_floating_point else torch.int64


def precision_for(ctx: Context, dtype: torch.dtype) -> str:
    """The PRECISION of `gemm_kernels`."""
    return PLAIN_PRECISIONS.get(sum_dtype(dtype)) or ctx.dot_precision(dtype)


def describe_problem(
    ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, epilogue: Epilogue
) -> gemm_tiles.Problem:
    (batch, m, k), n = a.shape, b.shape[2]
    plain = sum_dtype(a.dtype) in PLAIN_PRECISIONS
    loads_tile = epilogue.arguments["extra_row"] is not None
    tiles = (c, epilogue.extra if loads_tile else None)
    return gemm_tiles.Problem(
        batch,
        m,
        n,
        k,
        a.dtype.itemsize,
        matrix_units=not plain and (a.dtype != torch.float32 or ctx.dot_precision(a.dtype) != "ieee"),
        layout=_layout(a) + _layout(b),
        vectorised=_vectorised(a) and _vectorised(b),
        describable=ctx.target.descriptors and all(describable(_stored(x)) for x in (a, b)),
        loads_tile=loads_tile,
        gathers=n > 1 and any(x is not None and x.strides[2] != 1 for x in (c, epilogue.extra)),
        widens=any(x and x.dtype.itemsize > max(a.dtype.itemsize, 2) for x in tiles),
        plain=plain,
        whole_lines=has_whole_lines(c),
    )


def _layout(x: TensorSpec) -> str:
    return "n" if x.strides[2] == 1 else "t" if x.strides[1] == 1 else "s"


def _stored(x: TensorSpec) -> TensorSpec:
    """The distinct matrices of x, with the contiguous dimension last."""
    x = x.transpose(1, 2) if _layout(x) == "t" else x
    return x if x.strides[0] else x.view((1, *x.shape[1:]), x.strides)


def _vectorised(x: TensorSpec) -> bool:
    x = _stored(x.expand(x.shape))
    steps = (x.shape[2], *x.strides[:2])
    return x.aligned and x.strides[2] == 1 and all(step % _VECTOR == 0 for step in steps)


def operand(
    ctx: Context, name: str, x: TensorSpec, block: tuple[int, int], tma: bool, is_padded: bool = False
) -> dict[str, Any]:
    """The kernel's arguments for a, b or c. The rows of one that `is_padded` end with whole vectors."""
    access = f"{name.upper()}_ACCESS"
    if not (tma or is_padded):
        return {**strided(name, x, *_DIMS), access: "pointers"}
    stored, transposed = _stored(x), _layout(x) == "t"
    if not tma:
        whole = stored.view((*stored.shape[:2], ceil_div(stored.shape[2], _VECTOR) * _VECTOR), stored.strides)
        return {
            **strided(name, x, *_DIMS),
            name: whole,
            access: "padded_transposed" if transposed else "padded",
        }
    return {
        **strided(name, None, *_DIMS),
        name: descriptor_of(ctx, x, block),
        f"{name}_batch": int(stored.shape[0] > 1),
        access: "tma_transposed" if transposed else "tma",
    }


def descriptor_of(ctx: Context, x: TensorSpec, block: tuple[int, int]) -> DescriptorSpec:
    return ctx.descriptor(_stored(x), (1, *(block[::-1] if _layout(x) == "t" else block)))


def has_whole_lines(c: TensorSpec) -> bool:
    """TMA writes in 16-byte units, and what follows a row may belong to another tensor."""
    return describable(c) and c.shape[-1] * c.dtype.itemsize % ALIGNMENT == 0


def result(
    ctx: Context, c: TensorSpec, variant: gemm_tiles.GemmVariant, widens: bool, adds: bool = False
) -> dict[str, Any]:
    # A staging buffer for a whole tile of parts, or of a widened result, would not fit beside the pipeline.
    tma = variant.tma and variant.splits == 1 and not (widens or adds) and has_whole_lines(c)
    if tma and variant.halve_store:
        return {
            **operand(ctx, "c", c, (variant.block_m, variant.block_n // 2), tma),
            "C_ACCESS": "tma_halves",
        }
    arguments = operand(ctx, "c", c, (variant.block_m, variant.block_n), tma)
    if adds or (variant.tma and variant.persistent and not tma and variant.block_n > 128):
        return arguments | {"C_ACCESS": "added_quarters" if adds else "quarters"}
    return arguments


def _launch_tiles(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    epilogue: Epilogue,
    problem: gemm_tiles.Problem,
    variant: gemm_tiles.GemmVariant,
    variation: Variation,
) -> None:
    in_turns = gemm_tiles.takes_turns(variant, problem)
    kernel = epilogue.bind(
        gemm_kernels.gated_gemm_in_turns if in_turns else gemm_kernels.gemm, **variation.hooks
    )
    ctx.launch(kernel, **_tile_arguments(ctx, a, b, c, epilogue, problem, variant, variation))


def _tile_arguments(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    epilogue: Epilogue,
    problem: gemm_tiles.Problem,
    variant: gemm_tiles.GemmVariant,
    variation: Variation,
) -> dict[str, Any]:
    units = gemm_tiles.units(variant, problem)
    require(max(units, problem.m, problem.n, problem.k) < INT32_LIMIT, "a dimension is too long")
    steps = ceil_div(problem.k, variant.block_k * variant.splits)
    programs = min(units, ctx.target.processors if variant.persistent else ctx.target.max_programs)
    if variant.persistent and variant.tma:
        schedule = "pipelined"
    else:
        schedule = "looped" if variant.persistent or programs < units else "single"
    overruns = not variant.tma and steps * variant.block_k * variant.splits > problem.k
    b_block, up = (variant.block_k, variant.block_n), variation.up
    return dict(
        programs=programs,
        warps=variant.warps,
        stages=variant.stages,
        **operand(ctx, "a", a, (variant.block_m, variant.block_k), variant.tma, variant.repacks),
        **operand(ctx, "b", b, b_block, variant.tma, variant.repacks),
        up=up and operand(ctx, "up", up, b_block, variant.tma)["up"],
        **result(ctx, c, variant, problem.widens, variation.adds),
        **epilogue.arguments,
        **variation.arguments,
        m=problem.m,
        n=problem.n,
        k=problem.k if overruns else None,
        units=units,
        steps=steps,
        splits=variant.splits,
        BLOCK_M=variant.block_m,
        BLOCK_N=variant.block_n,
        BLOCK_K=variant.block_k,
        GROUP=variant.group,
        PRECISION=variation.precision or precision_for(ctx, a.dtype),
        SCHEDULE=schedule,
        INDEX=ctx.index_type(a, b, c, epilogue.extra, *variation.tensors),
    )


def _launch_sum(
    ctx: Context, parts: TensorSpec, c: TensorSpec, epilogue: Epilogue, variation: Variation
) -> None:
    batch, m, n = c.shape
    splits = parts.shape[0] // batch
    at_once = power_of_two(splits) if splits in _SUMMED_AT_ONCE and ctx.target.has_threads else 1
    elements = _PARTS_A_PROGRAM // at_once if at_once > 1 else power_of_two(ctx.target.max_block // 16)
    block_n = power_of_two(n, 16, elements)
    block_m = elements // block_n
    ctx.launch(
        epilogue.bind(gemm_kernels.add_splits, **variation.hooks),
        batch * ceil_div(m, block_m) * ceil_div(n, block_n),
        **strided("parts", parts, "batch", "row"),
        **strided("c", c, *_DIMS),
        **epilogue.arguments,
        **variation.arguments,
        m=m,
        n=n,
        splits=splits,
        AT_ONCE=at_once,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=ctx.index_type(parts, c, epilogue.extra, *variation.tensors),
    )
