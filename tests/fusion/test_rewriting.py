"""A rewrite keeps every gradient that a script can ask for, and lets it overwrite what PyTorch lets it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flag_gems.fusion import account, choices
from tests.fusion.test_patterns import ATTENTIONS, BF16, GATES, RMS_NORMS, ROTATIONS, Calling, fused, unit
from tests.harness import DEVICE, Tensors, running_as
from tests.models import tiny, tokens

fusing = functools.partial(running_as, ops=choices.OPS, strict=False)


def assert_stocks(script, tolerance=1e-4):
    """`script` gives tensors or None. Returns the kernels that ran."""
    wanted = script()
    with fusing() as ran:
        got = script()
    for ours, stock in zip(got, wanted, strict=True):
        assert (ours is None) == (stock is None)
        if stock is not None:
            torch.testing.assert_close(
                ours, stock, rtol=0, atol=tolerance * float(stock.detach().abs().max())
            )
    return ran.kernels


def test_attention_maps_have_their_gradients():
    model, ids = tiny(layers=1), tokens(2, 3)
    model.set_attn_implementation("eager")

    def attribution():
        outputs = model(ids, labels=ids, output_attentions=True)
        return torch.autograd.grad(outputs.loss, outputs.attentions)

    assert "rope" in assert_stocks(attribution)


@pytest.mark.parametrize("passed_on", [lambda x: x, lambda x: F.dropout(x, 0.0).contiguous()])
def test_a_returned_residual_gets_the_gradient_of_its_norm(passed_on):
    def block(x, branch):
        return unit(total := x + branch), passed_on(total)

    def script():
        normed, total = Calling(block)(Tensors()(3, 16, grad=True), Tensors(seed=1)(3, 16))
        return torch.autograd.grad((normed.sin() + total).sum(), total)

    assert "norm" in assert_stocks(script)


def with_norms(q, k, weight, cos, sin):
    return [ROTATIONS["halves"](weight * unit(x), cos, sin) for x in (q, k)]


def without_norms(q, k, weight, cos, sin):
    return [ROTATIONS["halves"](x, cos * weight, sin) for x in (q, k)]


@pytest.mark.parametrize("function", [with_norms, without_norms])
@pytest.mark.parametrize("used", [0, 1], ids=["q", "k"])
def test_a_rotation_that_nothing_uses_gives_no_gradient(function, used):
    def script():
        new = Tensors()
        learned = new(2, 5, 3, 16, grad=True), new(2, 5, 2, 16, grad=True), new(16, grad=True)
        result = Calling(function)(*learned, new(5, 1, 16), new(5, 1, 16))[used]
        return torch.autograd.grad(result.sin().sum(), learned, allow_unused=True)

    assert assert_stocks(script).count("rope") == 2


def test_a_frozen_tensor_that_turns_beside_a_learned_one_stays_frozen():
    new = Tensors()
    with fusing() as ran:
        q, k = Calling(without_norms)(new(1, 5, 2, 16, grad=True), new(1, 5, 2, 16), 1, *new(2, 5, 1, 16))
    assert (q.requires_grad, k.requires_grad, ran.kernels) == (True, False, ["rope"])


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("bound", [1.5, 1.7, 1.3])
def test_a_value_on_a_clamps_bound_gets_this_torchs_gradient(dtype, bound):
    def gate(a, b):
        return F.silu(a.clamp(max=bound)) * b.clamp(-bound, bound)

    a, b = torch.tensor([[bound, bound, 1, 1], [1, -bound, bound, 3]], dtype=dtype, device=DEVICE)
    assert fused(gate, a.requires_grad_(), b.requires_grad_()) == ["gated activation"]


ROWS, HEADS = (2, 4, 16), (1, 2, 16, 16)
SAVING = {
    "a norm": (RMS_NORMS["Gemma"], [ROWS, (16,)]),
    "a norm with a widened weight": (RMS_NORMS["PyTorch's, widened"], [ROWS, (16,)]),
    "PyTorch's norm": (lambda x: F.rms_norm(x, (16,)), [ROWS]),
    "a gate": (GATES["widened"], [ROWS, ROWS]),
    "angles": (lambda x, a, b: ROTATIONS["Flux"](x, a.float(), b.float()), [HEADS, (16, 16), (16, 16)]),
    "attention": (lambda q, k, v: ATTENTIONS["q scaled"](q, k * 1, v * 1, None), [HEADS] * 3),
    "a mask": (lambda q, mask: ((q * 1) @ (q * 2).mT / 8 + mask.detach()).softmax(-1) @ (q * 3), [HEADS] * 2),
}


@pytest.mark.parametrize(("function", "shapes"), SAVING.values(), ids=SAVING)
def test_a_script_may_overwrite_what_pytorch_does_not_save(function, shapes):
    def script():
        new = Tensors(BF16)
        leaves = [new(*shape, grad=True) for shape in shapes]
        inputs = [x * 1 for x in leaves]
        result = Calling(function)(*inputs)
        for x in (*inputs, result):
            x += 1
        return torch.autograd.grad(result.float().square().sum(), leaves, allow_unused=True)

    assert assert_stocks(script, tolerance=2**-5)


def test_a_stream_may_be_added_to_in_place_around_an_adapter():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(16, 16, dtype=BF16).requires_grad_(False)
            self.lora_A, self.lora_B = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

        def forward(self, x):
            return (self.base(x) + self.lora_B(self.lora_A(x.float()))).to(x.dtype)

    def script():
        stream = Tensors(BF16)(*ROWS)
        stream += layer(stream)
        return torch.autograd.grad(stream.float().square().sum(), [layer.lora_A.weight, layer.lora_B.weight])

    layer = Adapted().to(DEVICE)
    assert_stocks(script, tolerance=2**-5)
    assert [x for x, _, reason in account.credits(account.outcome_of(layer)) if not reason] == [
        "LoRA adapter"
    ]


def test_nothing_is_copied_that_pytorch_saves_too():
    x, weight = Tensors()(*ROWS, grad=True), Tensors()(16, grad=True)
    with fusing():
        result = Calling(RMS_NORMS["Llama"])(x, weight)
    assert [y.data_ptr() for y in result.grad_fn.saved_tensors[:2]] == [x.data_ptr(), weight.data_ptr()]


grouped = pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="stock's experts cannot be batched")


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_moe", marks=grouped)])
@pytest.mark.parametrize("batching", ["vectorised", "vmap"])
def test_batched_gradients(family, batching):
    model, ids = tiny(family, layers=1), tokens(1, 4)
    model.set_attn_implementation("eager")
    learned = [model.model.embed_tokens.weight, model.model.layers[0].input_layernorm.weight]

    def script():
        loss, upstream = model(ids, labels=ids).loss, torch.tensor([1.0, -2], device=DEVICE)
        if batching == "vmap":
            return torch.vmap(lambda each: torch.autograd.grad(loss, learned, each))(upstream)
        return torch.autograd.grad(loss, learned, upstream, is_grads_batched=True)

    assert "rope" in assert_stocks(script, tolerance=1e-3)
