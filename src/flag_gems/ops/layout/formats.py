"""The strides that ATen gives to a result, worked out from those of its inputs."""

from collections.abc import Sequence

from flag_gems.runtime.specs import TensorSpec, dense_strides


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def is_channels_last(x: TensorSpec) -> bool:
    """`x.is_contiguous(memory_format=torch.channels_last)`, or its 3-D form."""
    return x.ndim in (4, 5) and x.permute(*channels_last_order(x.ndim)).coalesced().strides in ((), (1,))


def suggested_order(x: TensorSpec) -> tuple[int, ...]:
    """`suggest_memory_format`, as an order for `Context.empty`: channels last if x's strides look like it."""
    plain = tuple(range(x.ndim))
    if x.ndim not in (4, 5) or not x.strides[1]:
        return plain
    least = 0
    for dim in reversed(channels_last_order(x.ndim)):
        # With all but the batch of size 1 the two formats have the same strides, and plain wins.
        if not x.shape[dim] or x.strides[dim] < least or (dim == 0 and least == x.strides[1]):
            return plain
        least = x.strides[dim] * x.shape[dim]
    return channels_last_order(x.ndim)


def preserved_strides(x: TensorSpec) -> tuple[int, ...]:
    """Those of `torch.empty_like(x)`."""
    return x.strides if x.packed else dense_strides(x.shape, _agreed_order(x.shape, [x.strides]))


def elementwise_strides(shape: Sequence[int], inputs: Sequence[TensorSpec]) -> tuple[int, ...]:
    """TensorIterator's: the inputs' memory order, the earlier input deciding where two disagree."""
    if all(x.shape == tuple(shape) for x in inputs):
        if all(x.contiguous for x in inputs):
            return dense_strides(shape)
        if len(shape) == 4 and all(map(is_channels_last, inputs)):
            return dense_strides(shape, channels_last_order(4))
        if all(x.packed and x.strides == inputs[0].strides for x in inputs):
            return inputs[0].strides
    return dense_strides(shape, _agreed_order(shape, [_broadcast_strides(x, shape) for x in inputs]))


def _broadcast_strides(x: TensorSpec, shape: Sequence[int]) -> list[int]:
    """Unlike `expand`, it keeps the stride of a dimension that has one element in `shape` too."""
    own = zip(x.shape, x.strides, shape[len(shape) - x.ndim :], strict=True)
    return [0] * (len(shape) - x.ndim) + [stride if size == wanted else 0 for size, stride, wanted in own]


def _agreed_order(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int]:
    def outer_than(first: int, second: int) -> bool | None:
        for own in strides:
            if own[first] and own[second]:
                if own[first] != own[second]:
                    return own[first] > own[second]
                if shape[first] > shape[second]:
                    return True
        return None

    # The comparison is not transitive, so only ATen's own insertion sort gives ATen's answer.
    inner_first = list(reversed(range(len(shape))))
    for moving in range(1, len(shape)):
        for other in reversed(range(moving)):
            verdict = outer_than(inner_first[other], inner_first[moving])
            if verdict:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif verdict is not None:
                break
    return inner_first[::-1]
