import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.compiler import compile_offline
from flag_gems.toolkit.audit.intent import may_load, scattered_accesses

H100 = named_target("sm_90")
X, ROWS, PLACES = (
    TensorSpec.dense(*spec)
    for spec in (((4096, 1024), torch.bfloat16), ((4096,), torch.int64), ((4096, 1024), torch.int64))
)


@pytest.mark.parametrize(
    ("op", "args", "scattered"),
    [
        ("index_select", (X, 0, ROWS), set()),
        ("softmax", (X, 1, False), set()),
        ("gather", (X, 1, PLACES), {"load"}),
        ("scatter", (X, 1, PLACES, X), {"store"}),
    ],
)
def test_only_an_index_for_each_element_excuses_narrow_accesses(op, args, scattered):
    launch = make_plan(OPS[op], args, {}, Conditions(H100)).launches[-1]
    assert scattered_accesses(compile_offline(launch, H100).asm["ttir"]) == scattered


@pytest.mark.parametrize(
    ("op", "args", "loaded"),
    [("mul", (X, X), [False, True, True]), ("select_backward", (X, [4096, 8, 1024], 1, 0), [False, True])],
)
def test_a_result_is_not_taken_for_a_loaded_tensor(op, args, loaded):
    launch = make_plan(OPS[op], args, {}, Conditions(H100)).launches[-1]
    assert may_load(compile_offline(launch, H100).asm["ttir"]) == loaded
