import random

import torch

from flag_gems.runtime.specs import TensorSpec, overlap, overlaps_itself


def random_view(pick):
    rank = pick.randint(1, 3)
    shape, strides = (tuple(pick.choices(values, k=rank)) for values in ([1, 2, 3], [0, 1, 2, 4, 6, 12, 24]))
    return TensorSpec(shape, strides, torch.float16, address=2 * pick.randrange(24), storage=0)


def elements(spec):
    return torch.arange(256).as_strided(spec.shape, spec.strides, spec.address // 2).flatten().tolist()


def test_no_overlap_is_ever_missed():
    pick, cleared = random.Random(0), 0
    for _ in range(3000):
        a, b = random_view(pick), random_view(pick)
        assert overlaps_itself(a) or len(set(elements(a))) == a.numel
        assert overlap(a, b) or set(elements(a)).isdisjoint(elements(b))
        cleared += not overlap(a, b) and not overlaps_itself(a)
    assert cleared > 500
