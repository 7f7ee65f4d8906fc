"""Variants that the audit misses. The compiler makes constants of sizes of 1; the interpreter does not."""

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import TensorSpec
from flag_gems.toolkit.audit import launch_findings

EVERY_GRADIENT = [True] * 3
EVERY_OPTION = (1, 0.1, 30.0, 1e-4, 0.5)


def calls(size, dtype):
    def new(rank, dtype=dtype):
        return TensorSpec.dense((size,) * rank, dtype)

    scalar, vector, matrix, cube = map(new, range(4))
    labels = new(1, torch.int64)
    yield "log_softmax", (cube, 1, False)
    yield "softmax_backward", (cube, cube, 1, dtype)
    yield "native_layer_norm", (matrix, [size], None, vector, 1e-5)
    yield (
        "native_layer_norm_backward",
        (matrix, matrix, [size], vector, vector, vector, vector, EVERY_GRADIENT),
    )
    yield "native_batch_norm", (cube, None, None, vector, vector, True, 0.1, 1e-5)
    yield (
        "native_batch_norm_backward",
        (cube, cube, None, vector, vector, None, None, False, 1e-5, EVERY_GRADIENT),
    )
    yield (
        "native_group_norm_backward",
        (cube, cube, vector, vector, vector, size, size, size, 1, [True, False, False]),
    )
    yield "nll_loss_backward", (vector, matrix, labels, vector, 0, 1, scalar)
    yield "binary_cross_entropy", (vector, vector, vector)
    yield "cross_entropy", (cube, new(2, torch.int64), vector, 0, False, *EVERY_OPTION)
    yield "cross_entropy_in_place", (matrix, vector, labels, None, *EVERY_OPTION, None)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(1, torch.float32), (300, torch.float64)], ids=["ones", "fp64"])
def test_they_compile_for_hopper(size, dtype):
    target = named_target("sm_90")
    failures = [
        (name, finding.message)
        for name, args in calls(size, dtype)
        for launch in make_plan(OPS[name], args, {}, Conditions(target)).launches
        for finding in launch_findings(launch, target)
        if finding.check in ("compile", "fit")
    ]
    assert not failures
