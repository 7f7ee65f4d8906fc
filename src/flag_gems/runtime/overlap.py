"""Whether writing one tensor can change another, judged from metadata. Doubt counts as overlap."""

from flag_gems.runtime.specs import TensorSpec


def overlaps_itself(tensor: TensorSpec) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return bool(tensor.numel)
            reach += stride * (size - 1)
    return False


def share_storage(a: TensorSpec, b: TensorSpec) -> bool:
    return a.storage is not None and a.storage == b.storage


def same_elements(a: TensorSpec, b: TensorSpec) -> bool:
    same_layout = a.shape == b.shape and a.expand(a.shape).strides == b.expand(b.shape).strides
    return share_storage(a, b) and a.start == b.start and a.dtype == b.dtype and same_layout


def overlap(a: TensorSpec, b: TensorSpec) -> bool:
    if not share_storage(a, b) or not a.numel or not b.numel:
        return False
    if a.start > b.start:
        a, b = b, a
    gap = b.start - a.start
    if gap >= a.span * a.dtype.itemsize:
        return False
    # Slices of one packed projection interleave: each keeps to its own window of every row.
    periods = (stride * a.dtype.itemsize for stride in a.strides if stride)
    return not any(_window(a, period) <= gap % period <= period - _window(b, period) for period in periods)


def _window(tensor: TensorSpec, period: int) -> int:
    """The bytes that it reaches within each `period` bytes."""
    size = tensor.dtype.itemsize
    steps = zip(tensor.shape, tensor.strides, strict=True)
    return size + sum((count - 1) * stride * size for count, stride in steps if stride * size % period)
