"""The patched ops under the rest of PyTorch: autocast, compile, torch.func and higher derivatives."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flag_gems
import flag_gems.fused
from tests.harness import DEVICE, Tensors, assert_accurate, check, exact, running_as, with_gradients

sdpa = F.scaled_dot_product_attention


def block(x, weight, projection):
    """One of each patched op."""
    q = (F.rms_norm(x, weight.shape, weight, 1e-5) @ projection).unflatten(-1, (2, -1)).transpose(1, 2)
    return sdpa(q, q * 0.5, q.flip(2), is_causal=True)


def block_inputs(length=6, grad=True):
    r = Tensors()
    return r(2, length, 32, grad=grad), r(32, grad=grad), r(32, 32, scale=0.2, grad=grad)


def triton_calls(*names):
    return [flag_gems.stats()[name].triton for name in names]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def test_autocast_reaches_the_kernels_in_half_precision():
    inputs = block_inputs()
    with running_as() as ran, torch.autocast(DEVICE, torch.bfloat16):
        got = block(*inputs)
    assert got.dtype == ran.launches[-1].arguments["out"].dtype == torch.bfloat16
    assert_accurate(got, block(*exact(*inputs)), roundings=4)


def test_the_functions_follow_autocast_too():
    x = Tensors()(1, 1, 4, 16)
    with running_as(), torch.autocast(DEVICE, torch.bfloat16):
        results = flag_gems.mm(x[0, 0], x[0, 0].T), flag_gems.scaled_dot_product_attention(x, x, x)
    assert [result.dtype for result in results] == [torch.bfloat16] * 2


def test_inference_mode_reaches_the_kernels():
    with torch.inference_mode():
        assert check(block, *block_inputs(grad=False), roundings=4).kernels == [
            "norm",
            "gemm",
            "attention",
        ]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_compiled_graph_runs_the_kernels(dynamic):
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for length in (6, 9):
        check(compiled, *block_inputs(length), reference=block, roundings=4)
    assert triton_calls("attention", "attention_backward", "rms_norm", "rms_norm_backward") == [2] * 4


@pytest.mark.slow
def test_inductor_runs_the_kernels_and_its_cache_tells_them_from_stock():
    compiled = torch.compile(block, fullgraph=True)
    check(compiled, *block_inputs(), reference=block, roundings=4)
    torch.compiler.reset()
    with_gradients(compiled, *block_inputs())
    assert triton_calls("attention", "attention_backward", "rms_norm", "rms_norm_backward") == [1] * 4


def test_dynamo_does_not_trace_into_a_kernel_after_a_graph_break():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compiler.disable(recursive=False)
    def untraced(*inputs):
        return F.rms_norm(torch.mm(*inputs), (4,))

    r = Tensors()
    with running_as() as ran:
        torch.compile(lambda a, b: untraced(a + 1, b), backend=backend)(r(4, 4), r(4, 4))
    assert ran.kernels == ["gemm", "norm"]
    assert len(graphs) == 1


def library_calls():
    r = Tensors()
    q, k = r(1, 5, 2, 16).transpose(1, 2).requires_grad_(), r(1, 1, 7, 16, grad=True)
    angles = r(1, 5, 16)
    return {
        "attention": (q, k, r(1, 1, 7, 8, grad=True), r(5, 7, grad=True), 0.0, False, 0.25, "input"),
        "rms_norm": (r(3, 8, grad=True), r(3, 8, grad=True), r(8, grad=True), 1, 1e-5, False),
        "rope": (q, r(1, 1, 5, 16, grad=True), angles, angles, None, False, True, torch.float32),
    }


@pytest.mark.parametrize("name", ["attention", "rms_norm", "rope"])
def test_library_ops_pass_opcheck(name):
    with running_as():
        torch.library.opcheck(getattr(torch.ops.flag_gems, name).default, library_calls()[name])
    assert all(triton_calls(name, f"{name}_backward"))


@pytest.mark.parametrize("name", ["attention", "rms_norm", "rope"])
def test_library_ops_fall_back_to_the_same_results(name):
    op = getattr(torch.ops.flag_gems, name)
    differentiable = lambda *args: tuple(x for x in op(*args) if x.requires_grad)  # noqa: E731
    args = library_calls()[name]
    with running_as():
        ours = [*op(*args), *with_gradients(differentiable, *args)]
    with running_as(strict=False, limits={"dtypes": frozenset()}) as ran:
        theirs = [*op(*args), *with_gradients(differentiable, *args)]
    assert not ran.launches
    torch.testing.assert_close(ours, theirs)
    assert [x.stride() for x in ours[:2]] == [x.stride() for x in theirs[:2]]


def penalty_gradients(function, *inputs):
    grads = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)


def test_second_derivatives_are_right():
    inputs = block_inputs()
    with sdpa_kernel(SDPBackend.MATH):
        wanted = penalty_gradients(block, *exact(*inputs))
    with running_as(strict=False):
        got = penalty_gradients(block, *inputs)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs, roundings=16)
    assert flag_gems.stats()["attention_backward"].reasons == {"a gradient of a gradient": 1}


def test_a_differentiable_gradient_drops_what_the_kernel_dropped():
    q = Tensors()(1, 2, 20, 16, grad=True)
    with running_as(strict=False):
        loss = sdpa(q, q, q, dropout_p=0.4).square().sum()
        (kernel,) = torch.autograd.grad(loss, q, retain_graph=True)
        (composed,) = torch.autograd.grad(loss, q, create_graph=True)
    assert triton_calls("attention_backward") == [1]
    assert_accurate(kernel, composed.cpu().double(), roundings=4)


def test_checkpointing_repeats_the_dropout():
    q = Tensors()(1, 2, 9, 16, grad=True)
    attend = lambda x: sdpa(x, x, x, dropout_p=0.5)  # noqa: E731
    results = []
    with running_as():
        for function in (attend, functools.partial(checkpoint, attend, use_reentrant=False)):
            torch.manual_seed(0)
            results.append(with_gradients(function, q))
    assert all(map(torch.equal, *results))
    assert triton_calls("attention") == [3]


def tangent_of(x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.rms_norm(forward_ad.make_dual(x, x.flip(0)), (32,), weight)).tangent


@pytest.mark.parametrize(
    "transformed",
    [
        lambda x, *rest: torch.func.grad(lambda x: block(x, *rest).square().sum())(x),
        lambda x, *rest: torch.vmap(block, (0, None, None))(x[:, None], *rest),
        lambda x, weight, _: tangent_of(x, weight),
        lambda x, *rest: torch.autograd.functional.jacobian(
            lambda x: block(x, *rest).sum((1, 2, 3)), x, vectorize=True
        ),
    ],
    ids=["grad", "vmap", "forward mode", "batched gradients"],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms_give_pytorchs_results(transformed):
    inputs = block_inputs(grad=False)
    wanted = transformed(*inputs)
    with running_as(strict=False):
        torch.testing.assert_close(transformed(*inputs), wanted, rtol=1e-4, atol=1e-4)


def test_an_exported_graph_holds_none_of_our_ops():
    class Block(torch.nn.Module):
        def forward(self, *inputs):
            return block(*inputs)

    with running_as(strict=False):
        exported = torch.export.export(Block(), block_inputs(grad=False)).run_decompositions()
    assert "flag_gems" not in str([node.target for node in exported.graph.nodes])


def test_an_explicit_sdpa_backend_is_respected():
    with running_as(strict=False), sdpa_kernel(SDPBackend.MATH):
        block(*block_inputs())
    assert (flag_gems.stats()["attention"].triton, flag_gems.stats()["attention"].native) == (0, 1)


def test_the_flop_counter_sees_attention():
    q = Tensors()(2, 3, 5, 16, grad=True)
    with running_as(), FlopCounterMode(display=False) as counter:
        sdpa(q, q, q).sum().backward()
    assert counter.get_total_flops() == (2 + 5) * 2 * (2 * 3 * 5 * 5 * 16)
    assert triton_calls("attention", "attention_backward") == [1, 1]


def test_multi_head_attention_trains_on_triton():
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True, device=DEVICE)
    wide = copy.deepcopy(layer).to("cpu", torch.float64)
    attend = lambda x: (layer if x.dtype == torch.float32 else wide)(x, x, x, need_weights=False)[0]  # noqa: E731
    assert "attention_grad_kv" in check(attend, Tensors()(2, 5, 32, grad=True), roundings=4).kernels
