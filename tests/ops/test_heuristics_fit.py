"""The heuristics pick variants at shapes that no case lists. Each one that they can pick must fit."""

import itertools

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.compiler import compile_offline


def products():
    sizes = (16, 64, 256, 512, 1664, 2048, 16384)
    for m, n, k in itertools.product(sizes, (*sizes, 50257), (256, 2048, 16384)):
        a, b = TensorSpec.dense((m, k), torch.bfloat16), TensorSpec.dense((k, n), torch.bfloat16, (1, 0))
        yield "mm", (a, b)
        yield "addmm", (TensorSpec.dense((n,), torch.bfloat16), a, b)
        yield "addmm", (TensorSpec.dense((m, n), torch.bfloat16), a, b)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_90", "sm_89"])
def test_every_gemm_variant_that_the_heuristic_picks_fits(chip):
    target, distinct = named_target(chip), {}
    for name, args in products():
        launch = make_plan(OPS[name], args, {}, Conditions(target)).launches[0]
        given = launch.arguments
        constants = [value for key, value in given.items() if key.isupper()]
        bias = given["extra"] and ("row" if given["extra_row"] is None else "tile")
        distinct[(*constants, given["splits"] > 1, bias)] = launch
    assert len(distinct) > 10
    needs = {form: compile_offline(launch, target).metadata.shared for form, launch in distinct.items()}
    assert {form: size for form, size in needs.items() if size > target.shared_memory} == {}
