# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl


@triton.jit
def _total(values, count, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), values.dtype.element_ty)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        sums += tl.load(values + index, index < count, other=0)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["divisor"])
def add_up(losses, weights, loss, total_weight, count, divisor, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    """One program adds partial sums in a fixed order. A mean is over the `weights`, else over `divisor`."""
    total = _total(losses, count, BLOCK)
    if weights is None:
        over = tl.cast(divisor, total.dtype)
    else:
        over = _total(weights, count, BLOCK)
        tl.store(total_weight, over.to(total_weight.dtype.element_ty))
    if MEAN:
        total /= over
    tl.store(loss, total.to(loss.dtype.element_ty))
