"""`flag_gems.attention`: windows, caps, ALiBi, sinks, hooks, and the keys split among programs."""

import functools
import math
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
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.engine import Engine, using_engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.program import KernelFailure
from flag_gems.runtime.triton_adapter.compiler import compile_offline
from flag_gems.toolkit.audit import inspect_launch
from tests.harness import (
    DEVICE,
    DTYPES,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    every_form,
    exact,
    interpreter_only,
    running_as,
    with_gradients,
)
from tests.ops.test_attention import ALL_THREE, ROUNDINGS, SMALL_TILE, qkv

SPLIT = ["attention", "attention_merge"]
NO_ATEN = ["programmable_attention"]  # It serves no ATen overload, so all else stays with PyTorch.


def by_definition(
    q, k, v, slopes=None, sinks=None, *, causal=False, window=None, softcap=None, q_offset=0,
    return_lse=False, score_mod=None, mask_mod=None, prob_mod=None, **_,
):  # fmt: skip
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    sizes = (*q.shape[:3], k.shape[2])
    batch, head, i, j = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    i = i + q_offset
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - slopes.expand(sizes[:2])[batch, head] * (i - j).abs()
    if score_mod:
        scores = score_mod(scores, batch, head, i, j)
    left, right = (math.inf if side in (None, -1) else side for side in window or (None, None))
    seen = (i - j <= left) & (j - i <= (0 if causal else right))
    if mask_mod:
        seen &= mask_mod(batch, head, i, j)
    weights = scores.masked_fill(~seen, -math.inf).exp()
    total = weights.sum(-1) + (0 if sinks is None else sinks.exp()[:, None])
    if prob_mod:
        weights = weights * torch.where(seen, prob_mod(batch, head, i, j), 0)
    out = weights / total.masked_fill(total == 0, 1)[..., None] @ v
    return (out, total.log()) if return_lse else out


def attend(q, k, v, slopes=None, sinks=None, **options):
    return flag_gems.attention(q, k, v, alibi_slopes=slopes, sinks=sinks, **options)


def check_options(*inputs, form="sm_80", forced=SMALL_TILE, in_pytorch=None, roundings=ROUNDINGS, **options):
    hooks = {name: value.fn for name, value in options.items() if "mod" in name}
    reference = functools.partial(by_definition, **{**options, **hooks, **(in_pytorch or {})})
    function = functools.partial(attend, **options)
    return check(function, *inputs, reference=reference, roundings=roundings, form=form, **forced)


def per_head(r, *shape):
    return (r(*shape, dtype=torch.float32).abs() / 8).requires_grad_()


@every_dtype
@every_form
def test_all_built_in_options_together_have_gradients(dtype, form):
    r = Tensors(dtype)
    inputs = (*qkv(r, 50, 50, 16, kv_heads=1, batch=2), per_head(r, 2, 2), r(2, grad=True))
    options = {"causal": True, "window": (20, 5), "softcap": 2.0, "return_lse": True}
    assert check_options(*inputs, form=form, forced={}, **options).kernels == ALL_THREE


@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e6])
def test_a_cap_of_any_size_is_accurate(softcap):
    check_options(*qkv(Tensors(torch.float16), 20, 20, 16, heads=1), softcap=softcap)


@pytest.mark.parametrize("seed", range(16))
def test_random_windows_and_options_are_accurate(seed):
    pick = random.Random(seed)
    r = Tensors(pick.choice(DTYPES), seed)
    queries, keys = pick.choice([3, 16, 45, 70]), pick.randint(30, 100)
    heads = pick.choice([1, 3])
    inputs = qkv(r, queries, keys, pick.choice([8, 16]), heads=heads, kv_heads=1)
    learned = [x if pick.random() < 0.4 else None for x in (per_head(r, heads).detach(), r(heads))]
    window = tuple(pick.choice([None, -1, 2, 15, 16, 33, 2**40]) for _ in range(2))
    options = {"causal": pick.random() < 0.4, "q_offset": pick.choice([0, 0, keys - queries, 19])}
    owned, walked = pick.choice([(32, 16), (16, 32), (16, 16)])
    forced = {"owned": owned, "walked": walked, "wide": seed % 2, "limits": {"max_programs": 5}}
    form = pick.choice(["sm_90", "sm_80", "ascend910b"])
    ran = check_options(*inputs, *learned, form=form, forced=forced, window=window, **options)
    assert set(ran.kernels) == set(ALL_THREE)


def test_a_query_that_sees_no_key_gives_zeros_and_no_gradient():
    inputs = qkv(Tensors(), 40, 20, 16, heads=1)
    check_options(*inputs, window=(3, 3), q_offset=-8)
    with running_as():
        out, lse = attend(*inputs, window=(3, 3), q_offset=-8, return_lse=True)
    blind = [*range(5), *range(31, 40)]
    assert (lse[0, 0] == -math.inf).nonzero().flatten().tolist() == blind
    assert not out[0, 0, blind].any()


def test_the_log_sum_exp_alone_has_a_gradient():
    r = Tensors(torch.float16)
    q, k, v = qkv(r, 20, 20, 16)
    inputs = (q, k, v.detach(), None, r(2, grad=True))
    lse_of = lambda f: lambda *x: f(*x, causal=True, return_lse=True)[1]  # noqa: E731
    assert (
        check(lse_of(attend), *inputs, reference=lse_of(by_definition), roundings=ROUNDINGS).kernels
        == ALL_THREE
    )


def test_a_second_derivative_is_pytorchs_and_is_counted():
    r = Tensors()
    inputs = (*qkv(r, 9, 9, 16), per_head(r, 2), r(2, grad=True))

    def penalty(function):
        def of(*x):
            out = function(*x, window=(3, 1), softcap=2.0)
            return torch.autograd.grad(out.square().sum(), x, create_graph=True)

        return of

    check(penalty(attend), *inputs, reference=penalty(by_definition), roundings=4, strict=False)
    assert flag_gems.stats()["programmable_attention_backward"].reasons == {"a gradient of a gradient": 1}


@interpreter_only
def test_a_window_makes_every_kernels_work_linear_in_length(monkeypatch):
    from flag_gems.runtime.triton_adapter.interpreter_repairs import RepairedBuilder

    matmuls, dot = [], RepairedBuilder.create_dot
    monkeypatch.setattr(RepairedBuilder, "create_dot", lambda *args: matmuls.append(1) or dot(*args))

    def count(length):
        matmuls.clear()
        with running_as("sm_80", owned=16, walked=16):
            inputs = qkv(Tensors(torch.float16), length, length, 16, heads=1)
            with_gradients(functools.partial(attend, window=(16, 16)), *inputs)
        return len(matmuls)

    # Nine matmuls for each of the three tiles in a row, less two corners.
    assert [count(64), count(128)] == [9 * (3 * 4 - 2), 9 * (3 * 8 - 2)]


@every_dtype
@pytest.mark.parametrize("queries", [1, 3])
def test_few_queries_split_the_keys_and_share_a_tile_with_their_group(dtype, queries):
    r = Tensors(dtype)
    inputs = (*qkv(r, queries, 900, 16, heads=3, kv_heads=1), per_head(r, 3).detach() / 50, r(3) + 5)
    options = {"causal": True, "window": (780, 0), "q_offset": 900 - queries, "return_lse": True}
    ran = check_options(*inputs, form="sm_90", forced={"walked": 128}, **options)
    assert ran.kernels == SPLIT + ALL_THREE[1:]
    arguments = ran.launches[0].arguments
    assert (arguments["splits"], arguments["PACK"]) == (3, 1 if dtype == torch.float32 else 3)


@pytest.mark.parametrize("kind", ["none", "boolean", "lowest"])
@pytest.mark.parametrize("queries", [1, 2])
def test_sdpa_splits_the_keys_too(kind, queries):
    q, k, v = (x.detach() for x in qkv(Tensors(torch.bfloat16), queries, 800, 16, kv_heads=1, batch=2))
    keep = torch.ones(2, 1, 1, 800, dtype=torch.bool, device=DEVICE)
    keep[0, ..., :500], keep[1] = False, False  # One share with no key, and a row with none at all.
    lowest = torch.zeros_like(keep, dtype=q.dtype).masked_fill(~keep, torch.finfo(q.dtype).min)
    sdpa = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    mask = {"none": None, "boolean": keep, "lowest": lowest}[kind]
    assert check(sdpa, q, k, v, mask, form="sm_90", roundings=ROUNDINGS).kernels == SPLIT


@triton.jit
def bent(score, batch, head, q_idx, kv_idx):
    return score * score * 0.1 + score * (head + 1) * 0.5 - (q_idx - kv_idx) * batch * 0.05


@triton.jit
def bent_grad(score, batch, head, q_idx, kv_idx):
    return score * 0.2 + (head + 1) * 0.5


@triton.jit
def thirds(batch, head, q_idx, kv_idx):
    return (q_idx + kv_idx + head) % 3 != 0


@triton.jit
def harmonic(batch, head, q_idx, kv_idx):
    return 1.0 / (q_idx - kv_idx + 1)  # Infinite at a hidden key.


@triton.jit
def broken(score, batch, head, q_idx, kv_idx):
    return tl.no_such_function(score)


HOOKS = {"score_mod": bent, "score_mod_grad": bent_grad, "mask_mod": thirds, "prob_mod": harmonic}


@pytest.mark.parametrize(
    "roles", [("score_mod", "score_mod_grad"), ("mask_mod",), ("prob_mod",), HOOKS], ids="+".join
)
@every_form
def test_hooks_are_accurate_with_gradients(roles, form):
    r = Tensors(torch.float16 if form == "sm_90" else torch.float32)
    inputs = (*qkv(r, 21, 37, 16, kv_heads=1, batch=2), per_head(r, 2))
    hooks = {role: HOOKS[role] for role in roles}
    ran = check_options(*inputs, form=form, causal=True, q_offset=4, softcap=3.0, **hooks)
    assert ran.kernels == ALL_THREE


def test_what_a_hook_gives_on_padding_reaches_no_result():
    @triton.jit
    def undefined_at_zero(score, batch, head, q_idx, kv_idx):
        return score * score / score

    @triton.jit
    def its_derivative(score, batch, head, q_idx, kv_idx):
        return score / score

    hooks = {"score_mod": undefined_at_zero, "score_mod_grad": its_derivative}
    check_options(*qkv(Tensors(), 21, 19, 16, heads=1), in_pytorch={"score_mod": None}, **hooks)


def test_a_gradient_through_a_score_hook_needs_its_derivative():
    q, k, v = qkv(Tensors(), 5, 5, 16)
    with running_as(), pytest.raises(RuntimeError, match=r"needs its derivative\. Pass score_mod_grad"):
        attend(q, k, v, score_mod=bent).sum().backward()
    assert check_options(q.detach(), k.detach(), v, score_mod=bent).kernels == ALL_THREE


class Compiling(InterpreterExecutor):
    """Compiles for its chip and fails as a device's executor does."""

    def program(self, plan, device):
        try:
            for launch in plan.launches:
                if (needed := compile_offline(launch, self.chip).metadata.shared) > self.chip.shared_memory:
                    raise triton.OutOfResources(needed, self.chip.shared_memory, "shared memory")
        except Exception as error:
            raise KernelFailure(str(error)) from error
        return super().program(plan, device)


@pytest.mark.filterwarnings("ignore:flag_gems leaves some")
@interpreter_only
def test_a_hook_that_does_not_compile_and_a_tile_that_does_not_fit_are_errors_that_say_so():
    inputs = qkv(Tensors(torch.float16), 32, 32, 64)
    with running_as(), pytest.raises(RuntimeError, match=r"a hook does not compile.*no_such_function"):
        attend(*inputs, score_mod=broken)
    with running_as("sm_89"), pytest.raises(ValueError, match=r"does not fit.*sm_89 has 101376"):
        attend(*inputs, config={"walked": 512, "stages": 4})
    with using_engine(Engine(Compiling(named_target("sm_89")), "cpu")):
        with pytest.raises(RuntimeError, match=r"(?s)a hook does not compile.*no_such_function"):
            attend(*inputs, score_mod=broken)
        with pytest.raises(RuntimeError, match="the tile does not fit"):
            attend(*inputs, config={"owned": 16, "walked": 128, "stages": 4, "warps": 8})


def test_a_dtype_that_the_chip_lacks_is_an_error_that_says_so():
    limits = {"dtypes": ("float16", "float32")}
    with running_as(limits=limits, strict=False), pytest.raises(ValueError, match="has no bfloat16"):
        attend(*qkv(Tensors(torch.bfloat16), 5, 5, 16))


def test_config_sets_the_tiles_of_each_pass():
    config = {"owned": 16, "walked": 64, "stages": 2, "warps": 2, "backward": {"owned": 32, "walked": 16}}
    ran = check_options(
        *qkv(Tensors(torch.float16), 40, 40, 16, heads=1), forced={}, window=(9, 9), config=config
    )
    tiles = [(launch.arguments["BLOCK_Q"], launch.arguments["BLOCK_K"]) for launch in ran.launches]
    assert tiles == [(16, 64), (32, 16), (16, 32)]
    assert (ran.launches[0].options["num_stages"], ran.launches[0].options["num_warps"]) == (2, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 4}, ValueError, r"window must be \(left, right\)"),
        ({"window": (-2, 0)}, ValueError, r"window must be \(left, right\)"),
        ({"softcap": -1.0}, ValueError, "softcap is not positive"),
        ({"sinks": torch.zeros(3, device=DEVICE)}, ValueError, r"sinks must have the shape \(2,\)"),
        ({"alibi_slopes": torch.zeros(3, 2, device=DEVICE)}, ValueError, r"\(2,\) or \(1, 2\)"),
        ({"score_mod": bent.fn}, TypeError, "must be a @triton.jit function"),
        ({"mask_mod": bent}, TypeError, r"mask_mod must take \(batch, head, q_idx, kv_idx\)"),
        ({"score_mod_grad": bent_grad}, ValueError, "without a score_mod"),
        ({"score_mod": bent, "score_mod_grad": triton.jit(bent.fn)}, ValueError, "both named bent"),
        ({"config": {"block_m": 64}}, ValueError, "no field 'block_m'"),
        ({"config": {"backward": {"owned": 48}}}, ValueError, "owned must be one of"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        flag_gems.attention(*qkv(Tensors(), 5, 5, 16), **options)


def test_built_in_options_compile_whole():
    r = Tensors()
    options = {"causal": True, "window": (6, 0), "softcap": 2.0, "return_lse": True, "config": {"owned": 16}}
    compiled = torch.compile(functools.partial(attend, **options), fullgraph=True, backend="aot_eager")
    for length in (20, 27):  # The second compiles for any length.
        inputs = (*qkv(r, length, length, 16, kv_heads=1), per_head(r, 2), r(2, grad=True))
        reference = functools.partial(by_definition, **options)
        assert (
            check(compiled, *inputs, reference=reference, roundings=ROUNDINGS, ops=NO_ATEN).kernels
            == ALL_THREE
        )


def test_hooks_run_between_compiled_graphs():
    inputs = qkv(Tensors(), 9, 9, 16)
    compiled = torch.compile(lambda *x: attend(*x, causal=True, **HOOKS) * 2, backend="aot_eager")
    with running_as(ops=NO_ATEN) as ran:
        got = with_gradients(compiled, *inputs)
    assert ran.kernels == ALL_THREE
    hooks = {role: hook.fn for role, hook in HOOKS.items()}
    wanted = with_gradients(lambda *x: by_definition(*x, causal=True, **hooks) * 2, *exact(*inputs))
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs, roundings=ROUNDINGS)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["programmable_attention", "programmable_attention_backward"])
@pytest.mark.parametrize("label", ["mistral window", "gemma 2 window cap", "three hooks"])
def test_the_options_keep_warpgroups_and_the_copy_engine(op, label):
    (case,) = (case for case in OPS[op].cases(torch.bfloat16) if case.label == label)
    conditions = Conditions(named_target("sm_90"), forced={"specialised": False})
    for launch in make_plan(OPS[op], case.args, {}, conditions).launches:
        inspection = inspect_launch(launch, named_target("sm_90"))
        assert inspection.findings == ()
        assert list(inspection.code.matrix) == ["HGMMA"] and inspection.code.tma_loads


def test_the_example_runs_on_triton_and_agrees_with_pytorch():
    path = Path(__file__).parents[2] / "examples/custom_attention.py"
    assert len(path.read_text().splitlines()) < 60
    with running_as(ops=NO_ATEN) as ran:
        runpy.run_path(str(path), run_name="__main__")  # It compares for itself.
    assert ran.kernels == ALL_THREE
