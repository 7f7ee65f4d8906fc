"""Plans a batch of tiny matmuls, such as a point cloud's transforms, with many to a program."""

from typing import Any

from flag_gems.ops.gemm import tiny_kernels
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.gemm import Epilogue
from flag_gems.templates.sizes import FLOATS, ceil_div, power_of_two

_LONGEST_SIDE, _LEAST_BATCH = 8, 1024
_PRODUCTS_A_PROGRAM = 8192


def are_tiny(ctx: Context, a: TensorSpec, b: TensorSpec) -> bool:
    """Each shape compiles a kernel, which a small batch would not repay."""
    fits = all(0 < side <= _LONGEST_SIDE for side in (*a.shape[1:], b.shape[2]))
    return fits and a.shape[0] >= _LEAST_BATCH and a.dtype in FLOATS and not ctx.target.has_vector_buffer


def multiply_tiny(ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, epilogue: Epilogue) -> None:
    m, k, n = map(power_of_two, (*a.shape[1:], b.shape[2]))
    batches = _PRODUCTS_A_PROGRAM // max(m * k * n, 8)
    ctx.flops += 2 * c.numel * a.shape[2]
    ctx.launch(
        tiny_kernels.tiny_matmuls,
        ceil_div(a.shape[0], batches),
        a=_matrices(a),
        b=_matrices(b),
        c=_matrices(c),
        bias=_matrices(epilogue.extra),
        alpha=epilogue.alpha,
        beta=epilogue.beta,
        batches=a.shape[0],
        BATCHES=batches,
        M=m,
        N=n,
        K=k,
        INDEX=ctx.index_type(a, b, c, epilogue.extra),
    )


def _matrices(x: TensorSpec | None) -> Any:
    layout = [None] * 5 if x is None else [*x.expand(x.shape).strides, *x.shape[1:]]
    return tiny_kernels.Matrices(x, *layout)
