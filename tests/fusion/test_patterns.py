"""Each pattern, in the spellings that people use, and beside computations that only look like it."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flag_gems
from flag_gems.fusion import account, choices
from tests.fusion import handwritten
from tests.harness import DEVICE, Tensors, assert_accurate, exact, running_as, with_gradients

BF16 = torch.bfloat16
INF = math.inf


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def fused(function, *inputs):
    """Each fusion that ran, or else its reason, once results and gradients are known to be stock's."""
    wanted = with_gradients(function, *inputs)
    flag_gems.reset_stats()
    with running_as(ops=choices.OPS) as ran:
        got = with_gradients(layer := Calling(function), *inputs)
    outcome = account.outcome_of(layer)
    assert not isinstance(outcome, str), outcome
    rough = any(x.dtype == BF16 for x in inputs)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == theirs.dtype
        largest = float(theirs.detach().nan_to_num(0).abs().max())
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=largest * (2**-5 if rough else 2**-17), equal_nan=True
        )
    found = sorted(reason or name for name, _, reason in account.credits(outcome))
    assert ran.launches or all(reason for _, _, reason in account.credits(outcome))
    return found


def cases(table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def unit(x):
    return x * torch.rsqrt(mean_square(x) + 1e-5)


RMS_NORMS = {
    "Llama": lambda x, w: w * unit(x.float()).to(x.dtype),
    "OLMo": lambda x, w: (w * unit(x.to(torch.float32))).type_as(x),
    "Gemma": lambda x, w: (unit(x.float()) * (1.0 + w.float())).type_as(x),
    "T5": lambda x, w: w * (x * (mean_square(x.float()) + 1e-5).rsqrt()).to(w.dtype),
    "a power": lambda x, w: (x.float() * (x.float().square().mean(2, True) + 1e-5) ** -0.5 * w).to(x.dtype),
    "a division": lambda x, w: w * x / torch.sqrt(1e-5 + (x * x).sum(dim=-1, keepdim=True) / x.size(-1)),
    "a wide result": lambda x, w: unit(x.float()) * w,
    "PyTorch's, widened": lambda x, w: F.rms_norm(x.float(), (16,), w.float(), 1e-5).to(x.dtype),
}


@cases(RMS_NORMS)
def test_rms_norm(function):
    new = Tensors(BF16)
    assert fused(function, new(2, 3, 16, grad=True), new(16, grad=True)) == ["RMSNorm"]
    assert flag_gems.stats()["rms_norm"].triton == flag_gems.stats()["rms_norm_backward"].triton == 1


@pytest.mark.parametrize("style", ["Llama", "OLMo"])
def test_a_norm_rounds_where_its_code_does(style):
    x, weight = Tensors(BF16)(8, 64), Tensors(BF16, 1)(64)
    with running_as(ops=["rms_norm"]):
        got = Calling(RMS_NORMS[style])(x, weight)
    share = {name: (got == RMS_NORMS[name](x, weight)).float().mean() for name in ("Llama", "OLMo")}
    assert share.pop(style) > 0.99 > 0.9 > share.popitem()[1]


def centred(x):
    return x - x.mean(-1, keepdim=True)


LAYER_NORMS = {
    "Cohere": lambda x, w: w * unit(centred(x)),
    "var": lambda x, w: w * centred(x) / (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt() + w.flip(0),
}
ONE_CALL = {
    "RMSNorm": lambda x, w: F.rms_norm(x, [16], w),
    "LayerNorm": lambda x, w: F.layer_norm(x, [16], w),
}


@cases(LAYER_NORMS)
def test_layer_norm(function):
    assert fused(function, Tensors()(2, 3, 16, grad=True), Tensors()(16, grad=True)) == ["LayerNorm"]


@pytest.mark.parametrize(
    ("name", "norm"), [*ONE_CALL.items(), ("RMSNorm", RMS_NORMS["Llama"]), ("LayerNorm", LAYER_NORMS["var"])]
)
def test_the_residual_add_joins_its_norm(name, norm):
    def block(x, branch, w):
        total = x + branch
        return norm(total, w), total * 2

    block.__wrapped__, new = norm, Tensors()
    inputs = new(2, 3, 16, grad=True), new(2, 3, 16, grad=True), new(16, grad=True)
    assert fused(block, *inputs) == [name, "residual add with its norm"]


NOT_NORMS = {
    "eps outside the root": lambda x, w: x / (mean_square(x).sqrt() + 0.1),
    "another dimension": lambda x, w: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-5),
    "another tensor": lambda x, w: x * torch.rsqrt(mean_square(x + 1) + 1e-5),
    "an unbiased variance": lambda x, w: centred(x) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5),
    "a detached scale": lambda x, w: x * torch.rsqrt(mean_square(x) + 1e-5).detach(),
    "squares rounded on purpose": lambda x, w: x * torch.rsqrt(mean_square(x.half()).float() + 1e-5),
}


@cases(NOT_NORMS)
def test_what_is_nearly_a_norm_is_left(function):
    assert fused(function, Tensors()(2, 3, 16, grad=True), Tensors()(16)) == []


def halves_turned(x):
    a, b = x.chunk(2, dim=-1)
    return torch.cat((-b, a), dim=-1)


def neighbours_turned(x):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-b, a], dim=-1).flatten(-2)


def assigned(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, out = cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def regrouped(x, cos, sin):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[..., :8], sin[..., :8]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def partial(x, cos, sin):
    turned, rest = x[..., :8], x[..., 8:]
    return torch.cat([turned * cos[..., :8] + halves_turned(turned) * sin[..., :8], rest], dim=-1)


ROTATIONS = {
    "halves": lambda x, cos, sin: x * cos + halves_turned(x) * sin,
    "backwards": lambda x, cos, sin: cos * x - sin * halves_turned(x),
    "Flux": lambda x, cos, sin: (x.float() * cos + neighbours_turned(x).float() * sin).to(x.dtype),
    "Wan": assigned,
    "DeepSeek": regrouped,
    "partial": partial,
    "nanoGPT": lambda x, cos, sin: handwritten.by_halves(x, cos[0, :, 0, :8]),
    "gpt-fast": lambda x, cos, sin: handwritten.by_stacked_pairs(x, cos[0]),
    "complex": lambda x, cos, sin: handwritten.by_complex_numbers(x, torch.complex(cos, sin)[0, ..., :8]),
}


@cases(ROTATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=["fp32", "bf16"])
def test_q_and_k_turn_in_one_launch(function, dtype):
    new, angles = Tensors(dtype), Tensors(seed=1)
    inputs = (
        new(2, 5, 4, 16, grad=True),
        new(2, 5, 2, 16, grad=True),
        angles(2, 5, 1, 16),
        angles(2, 5, 1, 16),
    )

    def both(q, k, cos, sin):
        return function(q, cos, sin), function(k, cos, sin)

    assert fused(both, *inputs) == ["RoPE"]
    assert flag_gems.stats()["rope"].triton == flag_gems.stats()["rope_backward"].triton == 1


@pytest.mark.parametrize(
    ("shape", "angles"), [((2, 3, 5, 16), (5, 16)), ((5, 3, 16), (5, 1, 16)), ((2, 1, 5, 16), (2, 1, 5, 16))]
)
def test_one_tensor_turns_alone_and_learned_angles_get_their_gradients(shape, angles):
    new = Tensors()
    x, tables = new(*shape, grad=True), [new(*angles, grad=True) for _ in "ab"]
    wanted = with_gradients(ROTATIONS["halves"], *exact(x, *tables))
    with running_as(ops=["rope"], strict=False) as ran:
        got = with_gradients(Calling(ROTATIONS["halves"]), x, *tables)
    assert ran.kernels == ["rope", "rope"]
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("style", "rotation", "heads_first"),
    [("Llama", "halves", True), ("Gemma", "partial", True), ("OLMo", "Flux", False), ("Llama", "Wan", False)],
)
def test_the_norms_of_q_and_k_join_their_rotation(style, rotation, heads_first, dtype):
    def block(q, k, q_weight, k_weight, cos, sin):
        q, k = RMS_NORMS[style](q, q_weight), RMS_NORMS[style](k, k_weight)
        if heads_first:
            q, k, cos, sin = (x.transpose(1, 2) for x in (q, k, cos, sin))
        return tuple(ROTATIONS[rotation](x, cos, sin) for x in (q, k))

    new = Tensors(dtype)
    learned = new(2, 5, 3, 16, grad=True), new(2, 5, 2, 16, grad=True), new(16, grad=True), new(16, grad=True)
    assert fused(block, *learned, new(1, 5, 1, 16), new(1, 5, 1, 16)) == ["RMSNorm", "RMSNorm", "RoPE"]
    assert (flag_gems.stats()["norm_rope"].triton, flag_gems.stats()["rms_norm_backward"].triton) == (1, 2)


def test_a_rotation_is_no_residual_of_the_norm_after_it():
    def block(x, cos, sin):
        return unit(ROTATIONS["halves"](x, cos, sin))

    new = Tensors()
    assert fused(block, new(2, 5, 3, 16, grad=True), new(5, 1, 16), new(5, 1, 16)) == ["RMSNorm", "RoPE"]


NOT_ROTATIONS = {
    "no sign": lambda x, cos, sin: x * cos + torch.cat([x[..., 8:], x[..., :8]], -1) * sin,
    "not swapped": lambda x, cos, sin: x * cos + torch.cat([-x[..., :8], x[..., 8:]], -1) * sin,
    "uneven": lambda x, cos, sin: x * cos + torch.cat([-x[..., 6:], x[..., :6]], -1) * sin,
    "scaled": lambda x, cos, sin: x * cos + 2 * halves_turned(x) * sin,
    "neighbours as halves": lambda x, cos, sin: x * cos + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * sin,
}


@cases(NOT_ROTATIONS)
def test_what_is_nearly_a_rotation_is_left(function):
    new = Tensors()
    assert fused(function, new(2, 5, 4, 16, grad=True), new(5, 1, 16), new(5, 1, 16)) == []


def spelled_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def gpt_oss(both, _):
    gate, up = both[..., ::2].clamp(min=None, max=2.0), both[..., 1::2].clamp(min=-2.0, max=2.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


GATES = {
    "SwiGLU": lambda a, b: F.silu(a) * b,
    "up first": lambda a, b: torch.mul(b, F.gelu(a, approximate="tanh")),
    "a sigmoid": lambda a, b: b * a * a.sigmoid(),
    "widened": lambda a, b: (F.gelu(a.float()) * b.float()).to(a.dtype),
    "spelled GELU": lambda a, b: spelled_gelu(a) * b,
    "joint": lambda a, b: F.silu((halves := a.chunk(2, -1))[0]) * halves[1],
    "clamped": lambda a, b: F.silu(a.clamp(max=2)) * torch.clamp(b, -1, 1.5),
    "gpt-oss": gpt_oss,
}


@cases(GATES)
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=["fp32", "bf16"])
def test_gate(function, dtype):
    new = Tensors(dtype)
    inputs = new(3, 32, scale=3, grad=True), new(3, 32, grad=function not in (gpt_oss, GATES["joint"]))
    assert fused(function, *inputs) == ["gated activation"]
    assert sum(x.triton for name, x in flag_gems.stats().items() if "gated" in name) == 2


def test_a_clamp_keeps_nan():
    a, b = torch.tensor([[math.nan, 1, INF, 2], [1, math.nan, -INF, 1.5]], device=DEVICE)
    assert fused(GATES["clamped"], a, b) == ["gated activation"]


GELUS = {
    "GPT-2": spelled_gelu,
    "BLOOM": lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    "erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
}


@cases(GELUS)
def test_gelu_spelled_out(function):
    assert fused(function, Tensors()(3, 32, scale=2, grad=True)) == ["GELU as one op"]


def test_a_gelu_with_another_constant_is_left():
    def almost(x):
        return 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044715 * x**3)))

    assert fused(almost, Tensors()(3, 32, grad=True)) == []


def scores_of(q, k):
    return q @ k.transpose(-1, -2) / 4


def with_sinks(q, k, v, seen):
    sinks = v[0, :, 0, 0].reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
    logits = torch.cat([scores_of(q, k) + torch.where(seen, 0.0, -1e30), sinks], dim=-1)
    return F.softmax(logits - logits.max(dim=-1, keepdim=True).values, dim=-1)[..., :-1] @ v


ATTENTIONS = {
    "plain": lambda q, k, v, seen: scores_of(q, k).softmax(-1) @ v,
    "q scaled": lambda q, k, v, seen: torch.softmax((q * 0.25) @ k.mT, 3, torch.float32).to(v.dtype) @ v,
    "einsum": lambda q, k, v, seen: torch.einsum(
        "bhij,bhjd->bhid", torch.einsum("b h i d, b h j d -> b h i j", q, k).softmax(dim=-1), v
    ),
    "three dimensions": lambda q, k, v, seen: torch.bmm(scores_of(q[0], k[0]).softmax(-1), v[0]),
    "filled": lambda q, k, v, seen: scores_of(q, k).masked_fill(~seen, -1e9).softmax(-1) @ v,
    "chosen": lambda q, k, v, seen: torch.where(seen, scores_of(q, k), -1e30).softmax(-1) @ v,
    "capped": lambda q, k, v, seen: F.dropout((torch.tanh(scores_of(q, k) / 0.7) * 0.7).softmax(-1), 0.0) @ v,
    "sinks": with_sinks,
}


def attention_inputs(grad=True):
    """The first query sees no key."""
    new = Tensors()
    return *(new(2, 2, 6, 16, grad=grad) for _ in "qkv"), torch.ones(6, 6, device=DEVICE).tril(-1).bool()


@cases(ATTENTIONS)
def test_attention_written_out(function):
    assert fused(function, *attention_inputs()) == ["attention written out"]
    assert flag_gems.stats()["programmable_attention_backward"].triton == 1


def test_a_row_of_minus_infinity_is_nan_as_in_pytorch():
    def attend(q, k, v, seen):
        return scores_of(q, k).masked_fill(~seen, -INF).softmax(-1) @ v

    assert fused(attend, *attention_inputs(grad=False)) == ["attention written out"]


def test_attention_is_left_with_a_reason():
    def returns_weights(q, k, v, seen):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v[..., :4], weights

    def drops(q, k, v, seen):
        return F.dropout(scores_of(q, k).softmax(-1), 1.0) @ v

    def weak_fill(q, k, v, seen):
        return scores_of(q, k).masked_fill(~seen, -3.0).softmax(-1) @ v

    assert fused(returns_weights, *attention_inputs()) == ["a value inside it is used elsewhere"]
    assert fused(drops, *attention_inputs()) == ["its dropout must draw PyTorch's numbers"]
    assert fused(weak_fill, *attention_inputs()) == []


def test_a_tensor_that_is_changed_in_place_keeps_its_own_calls():
    def changed_between(x, w):
        x = x * 1
        scale = torch.rsqrt(mean_square(x) + 1e-5)
        x[0] = 3
        return x * scale

    def changed_after(x, w):
        x = x * 1
        x += w * unit(x.float()).to(x.dtype)
        return x

    new = Tensors(BF16)
    assert fused(changed_between, new(3, 16), new(16)) == ["one of its tensors is changed in place"]
    assert fused(changed_after, new(3, 16, grad=True), new(16)) == ["one of its tensors is changed in place"]


def test_a_result_keeps_the_strides_that_later_code_can_see():
    def viewed(x, cos, sin):
        return partial(x.transpose(1, 2), cos, sin).view(-1), unit(x.transpose(1, 2)).transpose(1, 2).view(-1)

    new = Tensors()
    assert fused(viewed, new(2, 5, 3, 16, grad=True), new(5, 16), new(5, 16)) == ["RMSNorm", "RoPE"]


def test_a_call_that_the_kernel_declines_runs_the_original_calls():
    x = Tensors(torch.float64)(3, 16)
    with running_as(ops=["rms_norm"], strict=False):
        assert torch.equal(Calling(unit)(x), unit(x))
    assert flag_gems.stats()["rms_norm"].reasons == {"no kernel for float64": 1}


@pytest.mark.parametrize("style", handwritten.ROTATIONS)
def test_a_hand_written_llama(style):
    torch.manual_seed(0)
    model, ids = handwritten.Decoder(style).to(DEVICE), torch.arange(14, device=DEVICE).view(2, 7)
    step = functools.partial(with_gradients, lambda *parameters: model(ids), *model.parameters())
    wanted = step()
    with running_as(ops=choices.OPS):
        torch.testing.assert_close(step(), wanted, rtol=1e-4, atol=1e-4)
    counts = {name: counts[None] for name, counts in account.summary().sites.items()}
    assert counts == {
        "RMSNorm": 3 if style == "torchtitan" else 5,  # A norm that is one call of PyTorch's stays one.
        "residual add with its norm": 2,
        "RoPE": 2,
        "gated activation": 2,
        "projections of one input": 2,
        **({"attention written out": 2} if style == "nanoGPT" else {}),
    }
