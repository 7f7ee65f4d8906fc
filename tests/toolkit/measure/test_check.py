import functools
import itertools
import math

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.attention.workloads import EXAMPLE_HOOKS, backward_of, causal_case
from flag_gems.ops.baselines import BASELINES
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.engine import Engine, current_engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.registry import Case
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.specs import TensorSpec
from flag_gems.toolkit.measure.check import (
    Check,
    Refused,
    WrongResult,
    on_triton,
    scratch_arguments,
    torch_settings,
)
from flag_gems.toolkit.measure.clocks import local_device
from flag_gems.toolkit.measure.workloads import declared_workloads, selected_ops
from flag_gems.toolkit.tune.tasks import make_tasks, plan_of
from tests.harness import DTYPES

DEVICE = local_device()
SQUARE = TensorSpec.dense((256, 256), torch.bfloat16)
PRODUCT = Workload(OPS["mm"], Case("square", (SQUARE, SQUARE)))


def test_every_op_with_model_shapes_declares_a_baseline():
    assert {name for name, op in OPS.items() if list(op.cases(torch.bfloat16))} == set(BASELINES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", BASELINES)
def test_each_stock_call_computes_what_its_op_does(op, dtype):
    workloads = list(declared_workloads([OPS[op]], [dtype], "tiny"))
    assert workloads
    for workload in workloads:
        check = Check(workload, DEVICE)
        check(on_triton(current_engine(), OPS[op]))
        if not OPS[op].aten:
            check(functools.partial(functools.partial, OPS[op].reference))


def test_ropes_stock_call_gives_transformers_bits():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    workload = Workload(OPS["rope"], BASELINES["rope"].at_length(torch.bfloat16, 7, 256))
    args, _ = scratch_arguments(workload, DEVICE)
    torch.testing.assert_close(
        BASELINES["rope"].stock(*args), llama.apply_rotary_pos_emb(*args[:4]), rtol=0, atol=0
    )


def _one_element(value):
    def spoil(product):
        product[200, 100] += value
        return product

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda product: product * 1.03, "result 0 differs in"),
        (_one_element(10), r"in 1 of 65536 elements; at \[200, 100\]"),
        (_one_element(math.nan), "it is nan"),
        (lambda product: product[1:], r"has shape \(255, 256\)"),
    ],
)
def test_a_wrong_result_is_caught(spoil, message):
    with pytest.raises(WrongResult, match=message):
        Check(PRODUCT, DEVICE)(lambda a, b: lambda: spoil(a @ b))


def _workload(op, *args):
    return Workload(OPS[op], Case("", args))


def _sums_in_bf16(x, dim):
    """As CUDA's kernel does along an outer dimension."""
    return torch.stack(list(itertools.accumulate(x.unbind(dim))), dim)


def test_a_long_running_sum_is_judged_against_fp64():
    check = Check(_workload("cumsum", TensorSpec.dense((4096, 16), torch.bfloat16), 0), DEVICE)
    check(on_triton(current_engine(), OPS["cumsum"]))
    for wrong in (_sums_in_bf16, lambda x, dim: x.float().cumsum(dim).sub(x).to(x.dtype) * 1.03):
        with pytest.raises(WrongResult):
            check(functools.partial(functools.partial, wrong))


def test_a_long_sparse_row_is_judged_against_fp64():
    values, features = (TensorSpec.dense(shape, torch.bfloat16) for shape in ((6000,), (4096, 32)))
    indices = (TensorSpec.dense((count,), torch.int64) for count in (5, 6000))
    check = Check(_workload("csr_mm", values, *indices, 4096, features), DEVICE)
    ours = on_triton(current_engine(), OPS["csr_mm"])
    check(ours)
    with pytest.raises(WrongResult):
        check(lambda *args: lambda: ours(*args)() * 1.03)


def test_attentions_gradients_are_judged_from_the_result_that_was_saved():
    """The second query sees one key, so its true gradient is 0, and ours is all `out`'s rounding."""
    forward = causal_case("", torch.bfloat16, (1, 1, 264, 64), hooks=EXAMPLE_HOOKS)
    op = OPS["programmable_attention_backward"]
    check = Check(Workload(op, backward_of(forward)), DEVICE)
    args, _ = scratch_arguments(Workload(op, backward_of(forward)), DEVICE)
    of_q, of_k, of_v, *_ = on_triton(current_engine(), op)(*args)()
    exact = BASELINES[op.name].exact(*args)[0]
    assert (of_q - exact)[:, :, 1].abs().max() < 0.02 * of_q[:, :, 1].abs().max()
    check(lambda *_: lambda: [x.clone() for x in (of_q, of_k, of_v)])
    for spoiled in (of_q * 1.03, of_q.index_fill(2, torch.tensor([2], device=DEVICE), 0)):
        with pytest.raises(WrongResult):
            check(lambda *_, x=spoiled: lambda: [x, of_k.clone(), of_v.clone()])


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
def test_flex_attention_is_given_every_option_but_hooks():
    options = {"softcap": 5.0, "slopes": True, "sinks": True, "padded": True, "documents": True}
    case = causal_case("", torch.float32, (2, 1, 40, 32), 3, **options)
    rival = BASELINES["programmable_attention"].compiled_rivals["FlexAttention"]
    with torch.compiler.set_stance("force_eager"):
        Check(Workload(OPS["programmable_attention"], case), DEVICE)(
            functools.partial(functools.partial, rival)
        )


def test_a_kernel_cannot_pass_on_what_the_last_one_left_in_memory():
    check, memory = Check(PRODUCT, DEVICE), torch.empty(256, 256, dtype=torch.bfloat16, device=DEVICE)
    check(lambda a, b: lambda: torch.mm(a, b, out=memory))
    with pytest.raises(WrongResult):
        check(lambda a, b: lambda: memory)


def test_a_call_that_we_decline_is_never_timed_as_ours():
    x = torch.ones(4, 4, dtype=torch.complex64, device=DEVICE)
    with pytest.raises(Refused, match="no kernel for complex64"):
        on_triton(current_engine(), OPS["mm"])(x, x)()


def test_scratch_tensors_are_random_and_keep_their_layout():
    odd = TensorSpec((8, 16), (1, 24), torch.float16, address=6)
    (a, b), _ = scratch_arguments(Workload(OPS["mm"], Case("odd", (odd, odd))), DEVICE)
    assert (a.stride(), a.data_ptr() % 16) == ((1, 24), 6)
    assert 0.7 < a.std() < 1.3 and not torch.equal(a, b)


def test_a_recorded_tf32_call_is_planned_with_tf32():
    x = TensorSpec.dense((256, 256), torch.float32)
    workloads = [Workload(OPS["mm"], Case("", (x, x)), tf32) for tf32 in (False, True)]
    tasks, _ = make_tasks(workloads, named_target("sm_90"))
    assert len(tasks) == 2
    engine = Engine(InterpreterExecutor(named_target("sm_90")), "cpu")
    for task in tasks:
        with torch_settings(task.workload):
            plan = engine.plan(OPS["mm"], (x, x), {}, torch.device("cpu"), weighs_speed=False)
        assert plan.choice.shape_class == task.shape_class


def test_naming_an_op_brings_its_backward():
    assert [op.name for op in selected_ops(["rope"])] == ["rope", "rope_backward"]


@pytest.mark.parametrize("op", sorted(BASELINES.keys() - {"nonzero"}))  # Its shape needs data.
def test_stock_calls_take_every_model_shape_and_give_results_like_the_plans(op):
    baseline = BASELINES[op]
    workloads = list(declared_workloads([OPS[op]], [torch.bfloat16], "full"))
    if baseline.at_length:
        workloads.append(Workload(OPS[op], baseline.at_length(torch.bfloat16, 40960, 4096)))
    for workload in workloads:
        args, kwargs = scratch_arguments(workload, torch.device("meta"))
        results = baseline.bind(baseline.stock, *args, **kwargs)()
        planned = plan_of(workload, named_target("sm_90")).outputs
        results, planned = (x if isinstance(x, tuple | list) else (x,) for x in (results, planned))
        found = [x if x is None else (x.shape, x.dtype) for x in results]
        assert found == [x and (x.shape, x.dtype) for x in planned[: len(results)]], workload.case.label
