import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops import catalog
from flag_gems.ops.moe import biased_ops, expert_ops, formats
from flag_gems.ops.moe.expert_ops import fused_experts_impl
from flag_gems.ops.moe.ops import topk_softmax
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from tests.harness import (
    DEVICE,
    DTYPES,
    INTERPRETED,
    Tensors,
    assert_accurate,
    check,
    every_form,
    exact,
    running_as,
)

OPS = ("topk_softmax", "fused_experts")
KERNELS = ["place_slots", "project_tokens", "gemm_row_groups", "collect_tokens"]
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def route(logits, k, renormalize=False, index=torch.int32):
    outs = [torch.empty(len(logits), k, dtype=x, device=DEVICE) for x in (torch.float32, index, torch.int32)]
    assert topk_softmax(*outs, logits, renormalize) is None
    return outs


def layer(dtype=torch.float32, tokens=9, k=2, experts=3, width=32, inner=16, seed=0):
    new = Tensors(dtype, seed)
    w1, w2 = new(experts, 2 * inner, width, scale=width**-0.5), new(experts, width, inner, scale=inner**-0.5)
    ids = torch.randint(experts, (tokens, k), generator=new.generator, dtype=torch.int32).to(DEVICE)
    return [new(tokens, width), w1, w2, new(tokens, k, dtype=torch.float32).sigmoid(), ids]


def token_by_token(x, w1, w2, weights, ids, activation="silu", weigh_input=False):
    x, w1, w2, weights = exact(x, w1, w2, weights)
    out = torch.zeros_like(x)
    for token, choices in enumerate(ids.tolist()):
        for weight, expert in zip(weights[token], choices, strict=True):
            if 0 <= expert < len(w1):
                gate, up = (w1[expert] @ (x[token] * (weight if weigh_input else 1))).chunk(2)
                out[token] += (
                    w2[expert] @ (ACTIVATIONS[activation](gate) * up) * (1 if weigh_input else weight)
                )
    return out


@pytest.mark.parametrize("seed", range(6))
def test_the_router_picks_the_likeliest_experts_in_order(seed):
    pick = random.Random(seed)
    tokens, experts, renormalize = pick.randint(1, 40), pick.choice([1, 8, 60, 128]), seed % 2 == 0
    k, logits = pick.randint(1, min(experts, 9)), Tensors(DTYPES[seed % 3], seed)(experts, tokens, scale=3).T
    with running_as(pick.choice([None, "sm_90"]), ops=OPS, wide=seed == 1) as ran:
        weights, ids, sources = route(logits, k, renormalize, pick.choice([torch.int32, torch.int64]))
    assert ran.kernels == ["pick_experts"]
    shares, order = logits.cpu().double().softmax(1).sort(descending=True, stable=True)
    assert ids.tolist() == order[:, :k].tolist()
    assert_accurate(weights, shares[:, :k] / (shares[:, :k].sum(1, keepdim=True) if renormalize else 1))
    assert sources.tolist() == [[rank * tokens + token for rank in range(k)] for token in range(tokens)]


def test_a_tokens_ids_differ_whatever_its_logits():
    inf, nan = math.inf, math.nan
    logits = torch.tensor(
        [[0.0] * 5, [-inf] * 5, [1, nan, 2, nan, 0], [-inf, -inf, 3, -inf, -inf]], device=DEVICE
    )
    with running_as(ops=OPS):
        weights, ids, _ = route(logits, 3)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [1, 3, 2], [2, 0, 1]]
    torch.testing.assert_close(weights, logits.softmax(1).gather(1, ids.long()), equal_nan=True)


def test_the_routers_gradient_is_right_and_counted_as_pytorchs():
    logits = Tensors()(5, 8, grad=True)
    (got,) = torch.autograd.grad(route(logits, 3, True)[0][:, 0].sum(), logits)
    (wanted,) = torch.autograd.grad(logits.topk(3).values.softmax(1)[:, 0].sum(), logits)
    torch.testing.assert_close(got, wanted)
    assert flag_gems.stats()["topk_softmax"].reasons == {"a gradient is wanted": 1}


@pytest.mark.parametrize("seed", range(6))
def test_the_experts_match_a_loop_over_tokens(seed):
    pick = random.Random(seed)
    sizes = [pick.randint(1, most) for most in (20, 4, 5, 50, 30)]
    inputs, options = layer(DTYPES[seed % 3], *sizes, seed), (pick.choice(list(ACTIVATIONS)), seed % 2 == 1)
    if seed > 2:
        inputs = [x.mT.contiguous().mT for x in inputs]
    with running_as(ops=OPS, wide=seed == 0) as ran:
        got = fused_experts_impl(*inputs, False, *options)
    assert [name for name in ran.kernels if name in KERNELS] == KERNELS
    wanted = token_by_token(*inputs, *options)
    # The projection, the gate and each expert's result are rounded before the sum is.
    assert_accurate(got, wanted, roundings=2)
    torch.testing.assert_close(expert_ops.fused_experts_reference(*exact(*inputs), None, *options), wanted)


@every_form
def test_a_prompt_runs_on_the_chips_tiles_and_may_be_overwritten(form):
    inputs = layer(torch.bfloat16, tokens=350, k=3)
    wanted = token_by_token(*inputs)
    with running_as(form, ops=OPS) as ran:
        assert fused_experts_impl(*inputs, inplace=True) is inputs[0]
    down = ["gemm_row_groups"] if form == "sm_80" else ["list_row_tiles", "gemm_listed_tiles"]
    assert ran.kernels == [*KERNELS[:2], *down, KERNELS[3]] and inputs[0]._version == 1
    assert (ran.launches[-2].arguments["B_ACCESS"] == "pointers") == (form == "sm_80")
    assert_accurate(inputs[0], wanted, roundings=2)


@pytest.mark.parametrize("biased", [False, True])
def test_matmuls_that_persist_read_one_sorted_copy_of_each_operand(biased, monkeypatch):
    monkeypatch.setattr(formats, "_SIDE_THAT_REPAYS_A_COPY", 64)
    *learned, ids = layer(torch.bfloat16, tokens=110, k=2, experts=3, width=80, inner=80)
    ids[ids == 1], ids[::9, 1] = 2, -1  # One expert is idle, and the last places are empty.
    op = biased_ops.biased_experts_op if biased else expert_ops.trained_experts_op
    options = (None, "silu", True, 1.0, None) if biased else (None, "gelu", False)
    ran = check(
        lambda *inputs: op(*inputs, ids, *options)[0],
        *(x.requires_grad_() for x in learned),
        reference=lambda *inputs: op.reference(*inputs, ids.cpu(), *options)[0],
        roundings=4,
        form="sm_90",
        ops=OPS,
        persistent=True,
        limits={"processors": 2},
    )
    assert ran.kernels.count("spread_tokens") == 3 and ("project_listed_tiles" in ran.kernels) != biased
    assert not any(launch.arguments.get("picks") for launch in ran.launches)
    with torch.no_grad(), running_as("sm_90", ops=OPS, persistent=True):
        projected = op(*learned, ids, *options)[1]
    assert_accurate(projected, op.reference(*exact(*learned, ids), *options)[1].detach())


@pytest.mark.parametrize(
    ("op", "label", "copies", "gathers"),
    [
        ("fused_experts", "Mixtral prompt", 1, 0),
        ("fused_experts", "Qwen3 decoding", 0, 1),
        ("trained_experts", "Qwen3 training", 0, 1),
        ("trained_experts_backward", "Qwen3 training", 2, 1),
    ],
)
def test_tokens_are_copied_only_where_that_pays_and_into_a_buffer_that_is_there(op, label, copies, gathers):
    (case,) = (case for case in catalog.OPS[op].cases(torch.bfloat16) if case.label == label)
    plan = make_plan(catalog.OPS[op], case.args, {}, Conditions(named_target("sm_90")))
    spread = [x.arguments["rows"] for x in plan.launches if x.kernel.fn.__name__ == "spread_tokens"]
    assert spread == [plan.launches[-1].arguments["rows"]] * copies
    assert sum(bool(launch.arguments.get("picks")) for launch in plan.launches) == gathers
    if label in ("Mixtral prompt", "Qwen3 training") and "backward" not in op:
        assert "gated" in plan.shape_class
        assert {variant.persistent for variant in plan.choice.candidates()} == {False, True}


def test_an_id_that_names_no_expert_adds_nothing():
    *inputs, ids = layer(tokens=4)
    ids = torch.tensor([[-1, 2], [3, 2**32], [-(2**40), 0], [1, 1]], device=DEVICE)
    inputs[3][1] = math.nan
    with running_as(ops=OPS) as ran:
        got = fused_experts_impl(*inputs, ids)
    assert ran.kernels == KERNELS
    assert_accurate(got, token_by_token(*inputs, ids))


def test_the_shards_of_an_expert_map_add_up_to_the_layer():
    x, w1, w2, weights, ids = layer(experts=4)
    ids[0, 0], ids[1, 1] = 4, -1
    total = 0
    for own, local in (([3, 0], [1, -1, -1, 0]), ([1, 2], [-1, 0, 1, -1])):
        shard, expert_map = (x, w1[own], w2[own], weights, ids), torch.tensor(local, device=DEVICE)
        with running_as(ops=OPS) as ran:
            got = fused_experts_impl(*shard, global_num_experts=4, expert_map=expert_map, w1_scale=None)
        assert ran.kernels == KERNELS
        assert_accurate(got, expert_ops.fused_experts_reference(*exact(*shard, expert_map), "silu", False))
        total += got
    assert_accurate(total, token_by_token(x, w1, w2, weights, ids))


def test_no_tokens():
    with running_as(ops=OPS):
        assert route(Tensors()(0, 8), 2)[0].shape == (0, 2)
        assert fused_experts_impl(*layer(tokens=0), inplace=True).shape == (0, 32)


def test_a_tracer_sees_one_op_for_each_and_no_read_of_the_device():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen, (*inputs, _, _), logits = [], layer(), Tensors()(9, 3)
    with running_as(ops=OPS) as ran, Seen():
        weights, ids, _ = route(logits, 2)
        got = fused_experts_impl(*inputs, weights, ids)
    assert ran.kernels == ["pick_experts", *KERNELS]
    computed = [name for name in seen if not name.startswith(("aten.empty", "aten.copy_"))]
    assert computed == ["flag_gems.topk_softmax.default", "flag_gems.fused_experts.default"]
    assert_accurate(got, token_by_token(*inputs, *logits.softmax(1).topk(2)))


@pytest.mark.parametrize("seed", range(8))
def test_the_experts_gradients(seed):
    pick = random.Random(seed)
    sizes = [pick.randint(1, most) for most in (20, 4, 5, 50, 30)] if seed < 6 else [150, 3, 2, 64, 64]
    *learned, ids = layer(DTYPES[seed % 3], *sizes, seed)
    ids[0, 0] = -1
    for place, x in enumerate(learned):
        x.requires_grad_(seed < 4 or place != seed - 4)
    options = pick.choice(list(ACTIVATIONS)), seed % 2 == 1
    ran = check(
        lambda *inputs: fused_experts_impl(*inputs, False, *options),
        *learned,
        ids,
        reference=lambda *inputs: expert_ops.fused_experts_reference(*inputs, None, *options),
        roundings=4,
        form=[None, None, "ascend910b" if INTERPRETED else None, "sm_90"][seed // 2],
        ops=OPS,
    )
    assert "gate_slots_backward" in ran.kernels
    assert ("spread_tokens" in ran.kernels) == (INTERPRETED and seed // 2 == 2)


@pytest.mark.parametrize("weigh_input", [False, True])
def test_the_backward_reference_is_the_derivative(weigh_input):
    *learned, ids = exact(*layer(tokens=3, width=4, inner=2))
    learned = [x.requires_grad_() for x in learned]

    def run(*inputs):
        return fused_experts_impl(*inputs, ids, apply_router_weight_on_input=weigh_input)

    assert torch.autograd.gradcheck(run, learned, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, learned, fast_mode=True)


def biased_token_by_token(x, w1, w2, weights, ids, bias, activation, interleaved, slope, limit):
    rows = []
    for token, choices in enumerate(ids.tolist()):
        rows.append(torch.zeros_like(x[token]))
        for weight, expert in zip(weights[token], choices, strict=True):
            if 0 <= expert < len(w1):
                both = w1[expert] @ x[token] + (0 if bias is None else bias[expert])
                gate, up = (both[::2], both[1::2]) if interleaved else both.chunk(2)
                if limit is not None:
                    gate, up = gate.clamp(max=limit) * slope, (up.clamp(-limit, limit) + 1) / slope
                rows[-1] = rows[-1] + w2[expert] @ (ACTIVATIONS[activation](gate) * up) * weight
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("dtype", "has_bias", "gate", "form"),
    [
        (torch.float32, True, ("silu", True, 1.702, 0.75), None),
        (torch.float32, True, ("silu", True, 1.702, 0.75), "ascend910b" if INTERPRETED else None),
        (torch.float32, False, ("silu", False, 1.702, 0.75), None),
        (torch.float16, True, ("gelu", False, 1.0, None), None),
        (torch.bfloat16, True, ("silu", True, 1.702, 30.0), "sm_90"),
    ],
)
def test_biased_experts_and_their_gradients_match_a_loop_over_tokens(dtype, has_bias, gate, form):
    *learned, ids = layer(dtype, *((40, 2, 2, 64, 192) if form == "sm_90" else (11, 3, 4, 24, 21)))
    ids[0, 0], ids[1, 1] = -1, 99
    learned += [Tensors(dtype, 1)(*learned[1].shape[:2])] * has_bias

    def by(function):
        return lambda x, w1, w2, weights, bias=None: function(x, w1, w2, weights, ids, bias, *gate)

    ran = check(
        by(lambda *args: biased_ops.biased_experts_op(*args)[0]),
        *(x.requires_grad_() for x in learned),
        reference=by(lambda x, *args: biased_token_by_token(x, *args).to(x.dtype)),
        roundings=4,
        form=form,
        ops=OPS,
    )
    assert {"gate_biased_slots", "gate_biased_slots_backward"} <= set(ran.kernels)
    assert ("sum_places" in ran.kernels) == has_bias


@pytest.mark.parametrize("gate", [("silu", True, 1.702, 0.75), ("gelu", False, 1.0, None)])
def test_the_biased_backward_reference_is_the_derivative(gate):
    *learned, ids = exact(*layer(tokens=3, width=4, inner=2))
    learned = [x.requires_grad_() for x in (*learned, Tensors(torch.float64)(3, 4))]

    def run(*inputs):
        return biased_ops.biased_experts_op(*inputs[:4], ids, inputs[4], *gate)[0]

    torch.testing.assert_close(run(*learned), biased_token_by_token(*learned[:4], ids, learned[4], *gate))
    pieces = biased_ops.biased_experts_backward_op.reference(
        grad := Tensors(torch.float64, 1)(3, 4), None, [True] * 4, *learned[:4], ids, learned[4], *gate
    )
    torch.testing.assert_close(
        pieces, torch.autograd.grad(run(*learned), [*learned[:3], *learned[:2:-1]], grad)
    )


def test_tokens_that_are_overwritten_keep_their_gradient():
    x, *rest = layer()
    x.requires_grad_()
    grads = [
        torch.autograd.grad(fused_experts_impl(x * 1, *rest, inplace).sum(), x) for inplace in (False, True)
    ]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_bad_arguments_are_refused_by_name():
    x, w1, w2, weights, ids = inputs = layer()
    for error, message, call in [
        (NotImplementedError, "use_fp8_w8a8", lambda: fused_experts_impl(*inputs, use_fp8_w8a8=True)),
        (NotImplementedError, "w2_bias", lambda: fused_experts_impl(*inputs, w2_bias=x)),
        (
            NotImplementedError,
            "activation is 'relu2'",
            lambda: fused_experts_impl(*inputs, activation="relu2"),
        ),
        (ValueError, "pass expert_map", lambda: fused_experts_impl(*inputs, global_num_experts=8)),
        (ValueError, r"w1 .* must be \(3, 32, 32\)", lambda: fused_experts_impl(x, w1[:2], w2, weights, ids)),
        (TypeError, "topk_ids is torch.float32", lambda: fused_experts_impl(x, w1, w2, weights, weights)),
        (TypeError, "share a dtype", lambda: fused_experts_impl(x.half(), w1, w2, weights, ids)),
        (ValueError, "33 experts of 32", lambda: route(x, 33)),
    ]:
        with pytest.raises(error, match=message):
            call()
