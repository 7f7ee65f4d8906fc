import pytest
import torch
import torch.nn.functional as F

from flag_gems.ops.norm.ops import skip_layer_norm, skip_layer_norm_op
from tests.harness import Tensors, assert_accurate, check, every_dtype, exact, running_as

OPS = ["rope"]


def fused(x, residual, weight, bias):
    return skip_layer_norm(x, residual, x.shape[-1], weight, bias)


def stock(x, residual, weight, bias):
    return F.layer_norm(x + residual, x.shape[-1:], weight, bias)


def inputs(rows=5, width=40, dtype=torch.float32, grad=True):
    new = Tensors(dtype)
    return [new(*shape, grad=grad) for shape in [(rows, width)] * 2 + [(width,)] * 2]


@every_dtype
def test_the_add_costs_no_launch(dtype):
    witness = check(fused, *inputs(dtype=dtype), reference=stock, ops=OPS, form="sm_90", roundings=2)
    assert witness.kernels == ["norm", "norm_backward", "sum_columns", "sum_columns"]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("grad", [False, True])
def test_rows_that_do_not_fit_are_added_first(rows, grad):
    limits = {"max_block": 256, "processors": 2}
    witness = check(
        fused, *inputs(rows, 300, grad=grad), reference=stock, ops=OPS, form="sm_90", limits=limits
    )
    assert witness.kernels[0] == "map_added"


def test_inference_stores_no_sum_and_changes_no_input():
    tensors = inputs(grad=False)
    (launch,) = check(fused, *tensors, reference=stock, ops=OPS).launches
    assert launch.arguments["total"] is None
    torch.testing.assert_close(tensors, inputs(grad=False), rtol=0, atol=0)


def test_a_half_precision_branch_joins_a_broadcast_fp32_residual():
    x, residual, weight, bias = inputs()
    tensors = x.detach().bfloat16().requires_grad_(), residual[0].detach().requires_grad_(), weight, bias
    assert check(fused, *tensors, reference=stock, ops=OPS).launches[0].arguments["y"].dtype == torch.float32


def test_the_op_can_widen_the_norm_and_pass_a_gradient_through_the_sum():
    witness = check(
        lambda *tensors: skip_layer_norm_op(*tensors, 1, 1e-5, True, True)[:2],
        *inputs(dtype=torch.bfloat16),
        reference=lambda *tensors: (stock(*tensors), tensors[0] + tensors[1]),
        ops=OPS,
        roundings=2,
    )
    assert witness.launches[0].arguments["y"].dtype == torch.float32


def test_shapes_that_disagree_are_named():
    x, residual, weight, bias = inputs()
    with pytest.raises(RuntimeError, match="normalized_shape is 40"):
        fused(x, residual, weight, bias[1:])


def test_second_derivatives_are_right():
    def penalty(norm):
        def of(*tensors):
            return torch.autograd.grad(norm(*tensors).pow(3).sum(), tensors[0], create_graph=True)[0]

        return of

    witness = check(penalty(fused), *inputs(), reference=penalty(stock), ops=OPS, strict=False, roundings=4)
    assert witness.kernels[0] == "norm"


def test_torch_func_falls_back_to_right_results():
    x, *rest = inputs(grad=False)
    with running_as(ops=OPS, strict=False) as witness:
        got = torch.func.jacfwd(fused)(x, *rest)
    assert not witness.launches
    assert_accurate(got, torch.func.jacrev(stock)(*exact(x, *rest)))


def test_a_compiled_graph_runs_the_kernels():
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert check(compiled, *inputs(), reference=stock, ops=OPS).kernels[:2] == [
        "norm",
        "norm_backward",
    ]


def test_opcheck():
    with running_as(ops=OPS) as witness:
        torch.library.opcheck(torch.ops.flag_gems.skip_layer_norm.default, (*inputs(), 1, 1e-5, False, True))
    assert "norm_backward" in witness.kernels
