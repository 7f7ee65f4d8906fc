"""LoRA's matmuls, merged so that no wide tensor is written, or read again, for an adapter's sake."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.linear import kernels, workloads
from flag_gems.runtime import calls
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import Scalar, TensorSpec, describable
from flag_gems.runtime.tracing import is_traced
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import Epilogue, Variation, descriptor_of, has_tma, multiply, plan_persistent
from flag_gems.templates.jobs import Job, launch_jobs
from flag_gems.templates.sizes import FLOATS, SMALLEST_DOT, ceil_div, power_of_two

_HALVES = (torch.float16, torch.bfloat16)


def is_offered(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether these ops may serve adapters that multiply in `dtype` beside x.

    Only on Hopper has a clock shown our matmul level with cuBLAS's.
    """
    engine = current_engine()
    if dtype not in _HALVES or x.device.type != engine.device_type or is_traced(x):
        return False
    return engine.executor.target(x.device).is_hopper


def attempt(op: Op, *args: Any, weighs_speed: bool = True) -> Any:
    """The op's results, or None where the caller is to use ATen's ops. `strict` judges those."""
    prepared = calls.prepare(
        op, args, weighs_speed=weighs_speed and calls.weighs_speed(), tentative=calls.settings.strict
    )
    return prepared[0](prepared[1]) if prepared else None


def _require_halves(ctx: Context, *tensors: TensorSpec | None) -> None:
    is_alike = len({x.dtype for x in tensors if x}) == 1
    require(is_alike, "the adapter is not of its layer's dtype; autocast would make it so")
    ctx.require_dtypes(_HALVES, *tensors)


def _multiply_plainly(
    ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, addend: TensorSpec | None, factor: Any = None
) -> TensorSpec:
    """For the portable forms, which are separate matmuls."""
    epilogue = Epilogue(gemm_kernels.scale_and_add, addend and addend.expand((1, *c.shape)), factor)
    multiply(ctx, a.unsqueeze(0), b.unsqueeze(0), c.unsqueeze(0), epilogue)
    return c


def adapted_mm_reference(a: Tensor, b: Tensor, hidden: Tensor, up: Tensor, addend: Tensor | None) -> Tensor:
    start = hidden @ up if addend is None else torch.addmm(addend, hidden, up)
    return torch.addmm(start, a, b, out=start)


@declare("adapted_mm", reference=adapted_mm_reference, cases=workloads.adapted_mm, may_do_less=True)
def adapted_mm_op(
    ctx: Context, a: TensorSpec, b: TensorSpec, hidden: TensorSpec, up: TensorSpec, addend: TensorSpec | None
) -> TensorSpec:
    """a @ b + hidden @ up + addend, with the adapter as one more step along k."""
    _require_halves(ctx, a, b, hidden, up, addend)
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0], "shapes do not multiply")
    m, n, rank = a.shape[0], b.shape[1], up.shape[0]
    require((hidden.shape, up.shape) == ((m, rank), (rank, n)), "the adapter has another shape")
    require(addend is None or addend.broadcasts_to((m, n)), "the addend does not broadcast")
    out = ctx.empty((m, n), a.dtype)
    if not has_tma(ctx):
        return _multiply_plainly(ctx, a, b, out, _multiply_plainly(ctx, hidden, up, out, addend))
    for x, like in ((hidden, a), (up, b)):
        stored = x if like.strides[1] == 1 else x.transpose(0, 1)
        require(describable(stored), "the rank is no multiple of 8, or the adapter lies unlike its layer")
    launch = plan_persistent(ctx, a.unsqueeze(0), b.unsqueeze(0), out.unsqueeze(0), addend, Variation())
    block_m, block_n, block_k = (launch[f"BLOCK_{side}"] for side in "MNK")
    launch["up"] = descriptor_of(ctx, up.unsqueeze(0), (block_k, block_n))
    ctx.launch(
        kernels.gemm_with_adapter,
        **launch,
        hidden=descriptor_of(ctx, hidden.unsqueeze(0), (block_m, block_k)),
        adapter_steps=ceil_div(rank, block_k),
    )
    ctx.flops += 2 * m * n * rank
    ctx.does_less = True
    return out


@dataclass(frozen=True)
class GradientsVariant:
    block_m: int
    block_n: int
    stages: int
    warps: int = 4


_GRADIENT_TILES = (GradientsVariant(64, 512, 3), GradientsVariant(64, 256, 4), GradientsVariant(128, 128, 4))
_HIGHEST_RANK, _SUMMED_BLOCK = 32, 256


def adapter_gradients_reference(
    grad: Tensor,
    hidden: Tensor,
    up: Tensor,
    grad_hidden: Tensor,
    hidden_factor: float,
    up_factor: float,
    dtype: torch.dtype,
) -> Tensor:
    torch.addmm(grad_hidden, grad, up, beta=0, alpha=hidden_factor, out=grad_hidden)
    return torch.addmm(up, grad.T, hidden, beta=0, alpha=up_factor).to(dtype)


@declare(
    "adapter_gradients",
    reference=adapter_gradients_reference,
    cases=workloads.adapter_gradients,
    runtime_scalars=("hidden_factor", "up_factor"),
    writes=("grad_hidden",),
    may_do_less=True,
)
def adapter_gradients_op(
    ctx: Context,
    grad: TensorSpec,
    hidden: TensorSpec,
    up: TensorSpec,
    grad_hidden: TensorSpec,
    hidden_factor: Scalar,
    up_factor: Scalar,
    dtype: torch.dtype,
) -> TensorSpec:
    """Writes hidden_factor * grad @ up to `grad_hidden`, and returns up_factor * grad^T @ hidden."""
    _require_halves(ctx, grad, hidden, up, grad_hidden)
    ctx.require_dtypes(FLOATS, dtype)
    require(grad.ndim == up.ndim == 2 and grad.shape[1] == up.shape[0], "shapes do not multiply")
    (m, n), rank = grad.shape, up.shape[1]
    require(hidden.shape == grad_hidden.shape == (m, rank), "the adapter has another shape")
    ctx.require_writable(grad_hidden, grad, hidden, up)
    grad_up = ctx.empty(up.shape, dtype)
    if not has_tma(ctx):
        _multiply_plainly(ctx, grad, up, grad_hidden, None, ctx.scalar(hidden_factor))
        return _multiply_plainly(ctx, grad.transpose(0, 1), hidden, grad_up, None, ctx.scalar(up_factor))
    require(rank <= _HIGHEST_RANK, "at this rank the partial sums would outweigh a second read")
    is_described = all(map(describable, (grad, hidden, up, grad_hidden))) and max(m, n) < INT32_LIMIT
    require(is_described, "the rank is no multiple of 8, or TMA cannot address the gradient")
    width = power_of_two(rank, SMALLEST_DOT)

    def grid(tile: GradientsVariant) -> tuple[int, int, int]:
        """Programs across and down, in one wave, and each one's steps."""
        across, tiles = ceil_div(n, tile.block_n), ceil_div(m, tile.block_m)
        steps = ceil_div(tiles, max(ctx.target.processors // across, 1))
        return across, ceil_div(tiles, steps), steps

    def part_bytes(tile: GradientsVariant) -> int:
        across, down, _ = grid(tile)
        return (across * m + down * n) * width * 4

    tiles = [x for x in _GRADIENT_TILES if x.block_n * width <= 512 * SMALLEST_DOT]
    shape_class = f"rank{width} m{power_of_two(m)} n{power_of_two(n)}"
    tile = ctx.choose(shape_class, min(tiles, key=part_bytes), lambda: tiles)
    across, down, steps = grid(tile)
    hidden_parts = ctx.empty((across, m, width), torch.float32)
    up_parts = ctx.empty((down, n, width), torch.float32)
    shared: dict[str, Any] = {
        "hidden_parts": hidden_parts,
        "up_parts": up_parts,
        "m": m,
        "n": n,
        "RANK": width,
    }
    shared["INDEX"] = ctx.index_type(hidden_parts, up_parts, grad_hidden)
    ctx.launch(
        kernels.through_up,
        across * down,
        warps=tile.warps,
        stages=tile.stages,
        **shared,
        grad=ctx.descriptor(grad, (tile.block_m, tile.block_n)),
        hidden=ctx.descriptor(hidden, (tile.block_m, width)),
        up=ctx.descriptor(up, (tile.block_n, width)),
        steps=steps,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
    )
    ctx.launch(
        kernels.sum_adapter_parts,
        sum(ceil_div(lines * width, _SUMMED_BLOCK) for lines in (m, n)),
        warps=8,
        **shared,
        grad_hidden=grad_hidden,
        grad_up=grad_up,
        rank=rank,
        across=across,
        down=down,
        grad_hidden_row=grad_hidden.strides[0],
        hidden_factor=ctx.scalar(hidden_factor),
        up_factor=ctx.scalar(up_factor),
        BLOCK=_SUMMED_BLOCK,
    )
    ctx.flops += 4 * m * n * rank
    # The parts are written and read, in place of a second read of grad.
    ctx.does_less = 2 * part_bytes(tile) < grad.nbytes
    return grad_up


_CAST_BLOCK, _CASTS_A_LAUNCH = 2048, 6


def cast_adapters_reference(downs: Sequence[Tensor], ups: Sequence[Tensor], dtype: torch.dtype) -> Any:
    ranks = [down.shape[0] for down in downs]
    stacked = downs[0].new_empty((sum(ranks), downs[0].shape[1]), dtype=dtype)
    cast_ups = [torch.empty_like(up, dtype=dtype) for up in ups]
    torch._foreach_copy_([*cast_ups, *stacked.split_with_sizes(ranks)], [*ups, *downs])
    return stacked, *cast_ups


@declare("cast_adapters", reference=cast_adapters_reference, cases=workloads.cast_adapters)
def cast_adapters_op(
    ctx: Context, downs: Sequence[TensorSpec], ups: Sequence[TensorSpec], dtype: torch.dtype
) -> tuple[TensorSpec, ...]:
    """The down weights stacked, and each up weight. ATen would give so few elements a dozen programs."""
    ctx.require_dtypes(FLOATS, *downs, *ups, dtype)
    require(downs and all(x.ndim == 2 and x.shape[1] == downs[0].shape[1] for x in downs), "shapes differ")
    require(all(x.contiguous and x.numel < INT32_LIMIT for x in (*downs, *ups)), "a weight is not contiguous")
    ends = list(itertools.accumulate(down.shape[0] for down in downs))
    stacked = ctx.empty((ends[-1], downs[0].shape[1]), dtype)
    cast_ups = [ctx.empty(up.shape, dtype) for up in ups]
    places = [
        stacked.narrow(0, end - down.shape[0], down.shape[0]) for down, end in zip(downs, ends, strict=True)
    ]
    jobs = (
        Job(ceil_div(x.numel, _CAST_BLOCK), {"x": x, "out": out, "size": x.numel}, {"BLOCK": _CAST_BLOCK})
        for x, out in zip((*downs, *ups), (*places, *cast_ups), strict=True)
        if x.numel
    )
    launch_jobs(ctx, "cast_adapter", kernels.cast_block, jobs, most=_CASTS_A_LAUNCH)
    return stacked, *cast_ups
