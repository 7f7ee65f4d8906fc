import random
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.gemm.epilogue_ops import epilogue_backward_op
from flag_gems.runtime import calls
from flag_gems.runtime.engine import Engine, using_engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.program import KernelFailure
from flag_gems.runtime.triton_adapter.compiler import compile_offline
from tests.harness import (
    DEVICE,
    DTYPES,
    Tensors,
    assert_accurate,
    check,
    every_form,
    exact,
    interpreter_only,
    running_as,
    with_gradients,
)

NAMED = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "swiglu": lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
}


def check_named(name, a, b, bias, config=None, **options):
    return check(
        lambda *inputs: flag_gems.gemm(*inputs, name, config=config),
        *(a, b, bias),
        reference=lambda a, b, bias: NAMED[name](a @ b + (0 if bias is None else bias)),
        **options,
    )


@triton.jit
def weighted(acc, rows, cols, other, other_row, factor):
    return acc * factor + tl.load(other + rows * other_row + cols)


@triton.jit
def misspelt(acc, rows, cols):
    return tl.no_such_function(acc)


@triton.jit
def summed(acc, rows, cols):
    return tl.sum(acc, 1)[:, None]


@every_form
@pytest.mark.parametrize("name", NAMED)
def test_a_named_epilogue_is_one_launch_and_has_gradients(name, form):
    r = Tensors(torch.bfloat16)
    inputs = r(2, 36, 48, grad=True), r(96, 48, scale=0.2).T.requires_grad_(), r(96, grad=True)
    witness = check_named(name, *inputs, form=form)
    assert witness.kernels.count("gemm") == 3 and len(witness.kernels) == (4 if name else 3)
    assert witness.launches[0].arguments["A_ACCESS"] == ("tma" if form == "sm_90" else "pointers")


@pytest.mark.parametrize("shape", [(2, 9, 24), (24,), (9, 1)])
def test_a_residual_broadcasts_and_has_a_gradient(shape):
    r = Tensors()
    check(
        lambda a, b, bias, residual: flag_gems.gemm(a, b, bias, "residual", (residual,)),
        *(r(2, 9, 20, grad=True), r(20, 24, grad=True), r(24, grad=True), r(*shape, grad=True)),
        reference=lambda a, b, bias, residual: a @ b + bias + residual,
    )


def test_any_shape_layout_and_dtype():
    rng = random.Random(0)
    for seed in range(16):
        r, name = Tensors(rng.choice(DTYPES), seed), rng.choice(list(NAMED))
        m, k, n = rng.choice([0, 1, 7, 70]), rng.choice([0, 1, 33, 80]), rng.choice([0, 2, 26, 80])
        a = rng.choice([r(m, k), r(k, m).T, r(m, 2 * k)[:, ::2]]).requires_grad_()
        b = rng.choice([r(k, n, scale=0.2), r(n, k, scale=0.2).T]).requires_grad_()
        bias = rng.choice([None, r(2 * n)[::2].requires_grad_()])
        check_named(name, a, b, bias, form=rng.choice([None, "sm_90"]), wide=seed % 2, roundings=2)


def test_the_activation_follows_the_sum_of_a_split_matmul():
    r = Tensors()
    config = {"block_m": 16, "block_n": 32, "block_k": 16, "stages": 2, "splits": 3}
    witness = check_named("gelu", r(20, 100, grad=True), r(100, 40, scale=0.1), r(40), config)
    assert witness.kernels[:2] == ["gemm", "add_splits"]
    first = witness.launches[0]
    assert (first.programs, first.arguments["BLOCK_K"], first.options["num_stages"]) == (12, 16, 2)


def test_a_widened_result_is_not_rounded_and_has_gradients():
    r = Tensors(torch.bfloat16)
    a, b = r(9, 40, grad=True), r(40, 24, grad=True)
    with running_as():
        out, *grads = with_gradients(lambda a, b: flag_gems.gemm(a, b, None, "silu", (), torch.float32), a, b)
    assert out.dtype == torch.float32
    for got, wanted in zip(
        (out, *grads), with_gradients(lambda a, b: F.silu(a @ b), *exact(a, b)), strict=True
    ):
        assert_accurate(got, wanted)


@pytest.mark.parametrize("name", ["relu", "gelu", "swiglu"])
def test_second_derivatives(name):
    def penalty(product):
        return lambda a, b: torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)[0]

    r = Tensors()
    check(
        penalty(lambda a, b: flag_gems.gemm(a, b, epilogue=name)),
        *(r(5, 8, grad=True), r(8, 6, grad=True)),
        reference=penalty(lambda a, b: NAMED[name](a @ b)),
        strict=False,
        roundings=2,
    )


def test_a_named_epilogue_compiles_whole():
    r = Tensors()
    fused = torch.compile(
        lambda a, b, bias: flag_gems.gemm(a, b, bias, "swiglu", config={"block_m": 16}),
        backend="aot_eager",
        fullgraph=True,
    )
    inputs = r(2, 5, 8, grad=True), r(8, 6, grad=True), r(6, grad=True)
    assert "gemm" in check(fused, *inputs, reference=lambda a, b, bias: NAMED["swiglu"](a @ b + bias)).kernels


@pytest.mark.parametrize(("form", "config"), [("sm_90", None), ("sm_80", {"splits": 2})])
def test_a_users_epilogue_reads_tensors_with_no_mask_and_numbers_at_each_call(form, config):
    r = Tensors(torch.float16)
    a, b, bias, other = r(70, 48), r(48, 40), r(40), r(70, 40)
    with running_as(form) as witness:
        got = [
            flag_gems.gemm(a, b, bias, weighted, (other, 40, factor), config=config) for factor in (2.0, 3.5)
        ]
    a, b, bias, other = exact(a, b, bias, other)
    for out, factor in zip(got, (2.0, 3.5), strict=True):
        assert_accurate(out, (a @ b + bias) * factor + other)
    assert flag_gems.stats()["gemm"].triton == 2
    assert witness.launches[0] is witness.launches[len(witness.launches) // 2]


def test_a_users_epilogue_refuses_a_gradient():
    r = Tensors()
    for a, other in ((r(4, 4, grad=True), r(4, 4)), (r(4, 4), r(4, 4, grad=True))):
        with pytest.raises(RuntimeError, match="weighted has no gradient"):
            flag_gems.gemm(a, r(4, 4), None, weighted, (other, 4, 1.0))
        with torch.no_grad():
            assert not flag_gems.gemm(a, r(4, 4), None, weighted, (other, 4, 1.0)).requires_grad


@pytest.mark.filterwarnings("ignore:flag_gems leaves some")
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epilogue": "tanh"}, ValueError, "epilogue is 'tanh'"),
        ({"epilogue": torch.tanh}, TypeError, "must be a @triton.jit function"),
        ({"epilogue": "residual"}, ValueError, r"needs epilogue_args=\(residual,\)"),
        ({"epilogue": "relu", "epilogue_args": (1,)}, ValueError, "takes no epilogue_args"),
        ({"epilogue": "swiglu"}, RuntimeError, "even number of columns, not 5"),
        ({"epilogue": weighted}, TypeError, "cannot take acc, rows, cols and 0 epilogue_args"),
        ({"epilogue": weighted, "epilogue_args": (1,) * 9}, ValueError, "the most is 8"),
        ({"epilogue": misspelt}, RuntimeError, "(?s)did not compile.*no_such_function"),
        ({"epilogue": summed}, RuntimeError, "(?s)did not compile.*a tile of acc's shape"),
        ({"out_dtype": torch.int32}, RuntimeError, "no kernel for int32"),
        ({"config": {"tile": 64}}, ValueError, "no field 'tile'"),
        ({"config": {"block_m": 48}}, ValueError, "'block_m'. is 48"),
        ({"config": {"block_m": 512, "block_k": 512}}, RuntimeError, "does not fit: it needs at least"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    r = Tensors()
    with running_as("sm_80"), pytest.raises(error, match=message):
        flag_gems.gemm(r(3, 4), r(4, 5), **options)


@interpreter_only
def test_a_dtype_that_the_chip_lacks_is_named():
    r = Tensors(torch.bfloat16)
    with running_as("sm_75"), pytest.raises(RuntimeError, match="sm_75 has no bfloat16"):
        flag_gems.gemm(r(3, 4), r(4, 5))


@interpreter_only
@pytest.mark.filterwarnings("ignore:flag_gems leaves some")
def test_the_compilers_words_reach_the_caller_each_time():
    class Compiling(InterpreterExecutor):
        def program(self, plan, device):
            try:
                compile_offline(plan.launches[0], self.chip)
            except triton.CompilationError as error:
                raise KernelFailure(f"gemm: {error}") from error
            return super().program(plan, device)

    a, b = Tensors(torch.float16)(2, 16, 16)
    with using_engine(Engine(Compiling(named_target("sm_90")), "cpu")):
        assert_accurate(flag_gems.gemm(a, b, None, weighted, (a, 16, 2.0)), 2 * a.double() @ b.double() + a)
        for function, cause in ((misspelt, "no_such_function"), (summed, "acc's shape")) * 2:
            with pytest.raises(RuntimeError, match=f"(?s)did not compile.*{cause}"):
                flag_gems.gemm(a, b, epilogue=function)


@pytest.mark.parametrize(("activation", "width"), [("swiglu", 9), ("swiglu", 4), ("silu", 8)])
def test_an_epilogues_gradient_must_have_the_shape_of_its_result(activation, width):
    r = Tensors()
    with running_as(ops=["epilogue_backward"]), pytest.raises(calls.FallbackError, match="does not belong"):
        calls.run(epilogue_backward_op, r(3, 4), r(3, width), activation, torch.float32)


def test_the_example_runs_on_triton_and_is_short():
    path = Path(__file__).parents[2] / "examples/custom_epilogue.py"
    runpy.run_path(str(path), run_name="__main__")
    assert flag_gems.stats()["gemm"].triton == 1
    assert len(path.read_text().splitlines()) < 60


def test_a_persistent_gate_takes_its_two_weights_in_turns():
    r, config = Tensors(torch.bfloat16), {"persistent": True, "block_m": 64, "block_n": 64}
    inputs = r(150, 72, scale=0.2, grad=True), r(272, 72).T, r(272)
    witness = check_named("swiglu", *inputs, config, form="sm_90", limits={"processors": 4})
    assert witness.kernels[0] == "gated_gemm_in_turns" and witness.launches[0].programs == 4


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_gelu_of_every_half_is_within_one_rounding(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(DEVICE).view(256, 256)
    got = flag_gems.gemm(values.new_zeros(256, 16), values.new_zeros(16, 256), values, "gelu").cpu().double()
    (x,), info = exact(values), torch.finfo(dtype)
    wanted = x * torch.special.erfc(-x * 0.5**0.5) / 2
    torch.testing.assert_close(got, wanted, rtol=0.51 * info.eps, atol=2.0**-24, equal_nan=True)
