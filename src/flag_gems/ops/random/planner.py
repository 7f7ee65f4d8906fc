import torch

from flag_gems.ops.pointwise.template import broadcast_shape
from flag_gems.ops.random import cases
from flag_gems.ops.random import distribution_kernels as kernels
from flag_gems.ops.random.cases import TENSOR
from flag_gems.ops.random.sampling import Distribution, sample
from flag_gems.ops.tile.sizes import ALL_DTYPES, ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, within
from flag_gems.runtime.specs import GeneratorSpec, TensorSpec, equals

_BERNOULLI = Distribution(kernels.bernoulli, check=kernels.check_probability)


@declare("uniform_", aten=("uniform_",), heavy=False, writes=("x",), cases=cases.matrices(TENSOR, -0.1, 0.1))
def uniform_(
    ctx: Context,
    x: TensorSpec,
    low: float = 0.0,
    high: float = 1.0,
    *,
    generator: GeneratorSpec | None = None,
) -> TensorSpec:
    """The bounds are part of the key, since only their values tell whether they are in order."""
    ctx.require_dtypes(ALL_FLOATS, x)
    largest = torch.finfo(x.dtype).max
    require(-largest <= low <= high <= largest and high - low <= largest, "the bounds do not suit the dtype")
    return sample(ctx, Distribution(kernels.uniform), generator, x, low, high)


@declare(
    "normal_",
    aten=("normal_",),
    heavy=False,
    runtime_scalars=("mean", "std"),
    writes=("x",),
    cases=cases.matrices(TENSOR, 0.0, 0.02),
)
def normal_(
    ctx: Context,
    x: TensorSpec,
    mean: Scalar = 0.0,
    std: Scalar = 1.0,
    *,
    generator: GeneratorSpec | None = None,
) -> TensorSpec:
    return _normal(ctx, x, mean, std, generator)


@declare(
    "normal",
    aten=[
        f"normal.{operands}{form}"
        for operands in ("Tensor_float", "float_Tensor", "Tensor_Tensor")
        for form in ("", "_out")
    ],
    heavy=False,
    runtime_scalars=("mean", "std"),
    reference=torch.normal,
    cases=cases.matrices(TENSOR, TENSOR),
)
def normal(
    ctx: Context,
    mean: TensorSpec | Scalar,
    std: TensorSpec | Scalar = 1.0,
    *,
    generator: GeneratorSpec | None = None,
    out: TensorSpec | None = None,
) -> TensorSpec:
    tensors = [x for x in (mean, std) if isinstance(x, TensorSpec)]
    ctx.require_dtypes(ALL_DTYPES, *tensors)
    # PyTorch broadcasts the means with `out=` itself, where std is a number.
    shape = broadcast_shape([*tensors, out] if out and not isinstance(std, TensorSpec) else tensors)
    return _normal(ctx, ctx.output(out, shape, (out or tensors[0]).dtype), mean, std, generator)


def _normal(
    ctx: Context,
    x: TensorSpec,
    mean: TensorSpec | Scalar,
    std: TensorSpec | Scalar,
    generator: GeneratorSpec | None,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    require(isinstance(std, TensorSpec) or within(std, 0), "std is negative")
    check = kernels.check_std if isinstance(std, TensorSpec) else None
    return sample(ctx, Distribution(kernels.normal, kernels.gaussians, check), generator, x, mean, std)


@declare(
    "exponential_",
    aten=("exponential_",),
    heavy=False,
    runtime_scalars=("rate",),
    writes=("x",),
    cases=cases.matrices(TENSOR),
)
def exponential_(
    ctx: Context, x: TensorSpec, rate: Scalar = 1.0, *, generator: GeneratorSpec | None = None
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    require(within(rate, 0) and not equals(rate, 0), "the rate is not positive")
    return sample(ctx, Distribution(kernels.exponential, kernels.exponentials), generator, x, rate)


@declare(
    "bernoulli_",
    aten=("bernoulli_.float", "bernoulli_.Tensor"),
    heavy=False,
    runtime_scalars=("p",),
    writes=("x",),
    cases=cases.matrices(TENSOR, 0.9),
)
def bernoulli_(
    ctx: Context, x: TensorSpec, p: TensorSpec | Scalar = 0.5, *, generator: GeneratorSpec | None = None
) -> TensorSpec:
    return _bernoulli(ctx, x, p, generator)


@declare("bernoulli", aten=("bernoulli", "bernoulli.out"), heavy=False, cases=cases.matrices(TENSOR))
def bernoulli(
    ctx: Context, p: TensorSpec, *, generator: GeneratorSpec | None = None, out: TensorSpec | None = None
) -> TensorSpec:
    return _bernoulli(ctx, ctx.output(out, p.shape, (out or p).dtype), p, generator)


def _bernoulli(
    ctx: Context, out: TensorSpec, p: TensorSpec | Scalar, generator: GeneratorSpec | None
) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, out)
    if isinstance(p, TensorSpec):
        ctx.require_dtypes(ALL_FLOATS, p)
        require(p.broadcasts_to(out.shape), "p does not broadcast to self")
    else:
        require(within(p, 0, 1), "p is not a probability")
    return sample(ctx, _BERNOULLI, generator, out, p)
