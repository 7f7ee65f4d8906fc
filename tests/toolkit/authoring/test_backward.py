"""An author's op trains on its own kernels, and the tools see its backward."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.authoring import Operator
from flag_gems.backends import named_target
from flag_gems.runtime.packs.discovery import read_manifest
from flag_gems.toolkit.packs.compiling import launches_for
from tests.harness import Tensors, assert_accurate, exact, with_gradients

SHAPES = {"pointwise": [(5, 9), (5, 9)], "reduction": [(2, 5, 9)], "gemm": [(5, 9), (9, 3)]}


def loaded(bench, kind="pointwise", **edits):
    bench.load(bench.new("mine", kind, "--backward", **edits).parent)
    return sys.modules["flaggems_mine"].mine


def assert_right_gradients(function, reference, *inputs):
    got, wanted = with_gradients(function, *inputs), with_gradients(reference, *exact(*inputs))
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs)


def triton_calls():
    return [flag_gems.stats()[name].triton for name in ("mine", "mine_backward")]


@pytest.mark.parametrize("kind", SHAPES)
def test_a_project_trains_as_generated(bench, kind):
    mine, r = loaded(bench, kind), Tensors()
    assert_right_gradients(mine, mine.alone.reference, *(r(*shape, grad=True) for shape in SHAPES[kind]))
    assert triton_calls() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", SHAPES)
def test_a_project_verifies_as_generated(bench, kind):
    bench.new("mine", kind, "--backward")
    forward, backward = bench.json("verify", "mine", "--dtype", "bfloat16")["ops"]
    assert backward["op"] == "mine_backward" and not backward["skipped"]
    assert backward["dtypes"]["bfloat16"]["calls"] == forward["dtypes"]["bfloat16"]["calls"]


def test_verify_finds_a_backward_that_was_left_behind(bench):
    cubed = ("x * x + y", "x * x * x + y")
    bench.new("mine", "pointwise", "--backward", kernels=cubed, reference=cubed)
    forward, backward = bench.json("verify", "mine", "--dtype", "float32", code=1)["ops"]
    assert forward["ok"] and {x["result"] for call in backward["failures"] for x in call["results"]} == {0}


def test_keywords_a_shared_tensor_and_checkpointing(bench):
    mine, r = loaded(bench), Tensors()

    def model(op):
        return lambda x, y: checkpoint(lambda: op(y=op(y, y), x=x), use_reentrant=False).sum()

    assert_right_gradients(model(mine), model(mine.alone.reference), r(4, grad=True), r(4, grad=True))
    assert triton_calls()[1] == 2


def test_autograd_computes_a_declined_backward(bench):
    mine, r = loaded(bench), Tensors()
    assert_right_gradients(mine, mine.alone.reference, r(3, 4, grad=True), r(4, grad=True))
    assert flag_gems.stats()["mine_backward"].reasons == {"the gradient of a broadcast input needs a sum": 1}


def test_second_derivatives_are_right(bench):
    def slope(op):
        return lambda x: torch.autograd.grad(op(x, x).square().sum(), x, create_graph=True)[0]

    mine = loaded(bench)
    assert_right_gradients(slope(mine), slope(mine.alone.reference), Tensors()(6, grad=True))


def test_a_missing_gradient_is_an_error(bench):
    mine, x = loaded(bench, backward=("return grad_x, grad_y", "return grad_x")), Tensors()(4, grad=True)
    with pytest.raises(TypeError, match=r"each of the 2 floating-point tensors.*returned 1"):
        mine(x, x).sum().backward()


def test_the_backward_kernel_is_precompiled_too(bench):
    pack = read_manifest(bench.new("mine", "pointwise", "--backward"))
    kernels = {launch.kernel.fn.__name__ for launch in launches_for(named_target("sm_90"), pack, [])}
    assert {"mine_kernel", "mine_backward_kernel"} <= kernels


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backward": lambda ctx, x: x}, r"a gradient for each floating-point result, and then \(x\)"),
        ({"backward": lambda ctx, x, grad: x}, r"it takes \(ctx, x, grad\)"),
        ({"backward": lambda ctx, grad, x: x, "aten": "silu"}, "keeps PyTorch's gradient"),
    ],
)
def test_a_backward_that_cannot_fit_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Operator("mine", lambda ctx, x: x, reference=torch.abs, cases=lambda dtype, tiny=False: (), **options)
