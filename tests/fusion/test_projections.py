"""Projections of one input, LoRA, and what is recomputed in place of being saved."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from flag_gems.fusion import account, choices
from flag_gems.ops import catalog
from flag_gems.runtime.policy import Policy
from flag_gems.runtime.registry import Provider
from tests.harness import DEVICE, Tensors, running_as
from tests.models import FUSED_OPS, assert_as_accurate_as_stock, step, tiny, tokens

peft = pytest.importorskip("peft")

OPS = ("gemm", "gated", "rms_norm", "rope")
"""The matmuls stay PyTorch's."""
BF16 = functools.partial(torch.autocast, DEVICE, torch.bfloat16)


def adapted(dtype=torch.float32, family="llama", narrow=False, settings=None, **options):
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    model = tiny(family, dtype, **settings or {})
    return peft.get_peft_model(model, config, autocast_adapter_dtype=not narrow).train()


def fused(description):
    return dict(account.summary().sites.get(description, {}))


@pytest.mark.parametrize(
    ("dtype", "context", "options"),
    [
        (torch.float32, torch.enable_grad, {}),
        (torch.bfloat16, BF16, {}),
        (torch.bfloat16, torch.enable_grad, {}),
        (torch.bfloat16, torch.enable_grad, {"narrow": True}),
        (torch.float32, BF16, {}),
        (
            torch.float32,
            torch.enable_grad,
            {"rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 7}, "use_rslora": True},
        ),
        (torch.bfloat16, BF16, {"bias": "all", "settings": {"attention_bias": True, "mlp_bias": True}}),
        (torch.float32, torch.enable_grad, {"family": "qwen3"}),
    ],
    ids=[
        "fp32",
        "autocast",
        "fp32 adapters",
        "bf16 adapters",
        "fp32 base",
        "ranks",
        "bias",
        "norms of heads",
    ],
)
def test_lora_is_as_accurate_as_stock(dtype, context, options):
    model = adapted(dtype, **options)
    assert_as_accurate_as_stock(
        model, tokens(), context, torch.bfloat16 if context is BF16 else dtype, running_as(ops=OPS)
    )
    assert fused("LoRA adapter") == {None: 14} and fused("projections of one input") == {None: 4}
    assert fused("gated activation") == {None: 2}


def seeded_step(model, scope):
    torch.manual_seed(1)
    with scope:
        return [*step(model, tokens()), torch.rand(3, device=DEVICE)]


def assert_stocks(model, ops=OPS):
    wanted = seeded_step(model, contextlib.nullcontext())
    torch.testing.assert_close(seeded_step(model, running_as(ops=ops)), wanted, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"lora_dropout": 0.3}, 14),
        ({"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.3}, 4),
        ({"target_modules": ["q_proj", "v_proj"]}, 4),
        ({"use_dora": True}, 0),
        ({"lora_bias": True, "settings": {"attention_bias": True, "mlp_bias": True}}, 0),
    ],
    ids=["dropout", "some with dropout", "some", "DoRA", "a bias of its own"],
)
def test_variants_give_stocks_results_and_draw_its_numbers(options, count):
    model = adapted(**options)
    assert_stocks(model)
    assert fused("LoRA adapter").get(None, 0) == count


def test_two_adapters_at_once_and_none():
    model = adapted()
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    assert_stocks(model)
    assert fused("LoRA adapter") == {None: 28}
    with model.disable_adapter(), torch.no_grad():
        wanted = model(tokens()).logits
        with running_as(ops=OPS):
            torch.testing.assert_close(model(tokens()).logits, wanted, rtol=2e-4, atol=2e-5)


def test_a_quantised_base_keeps_its_own_product():
    class Int8(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.register_buffer("codes", (linear.weight * 50).round().to(torch.int8))

        def forward(self, x):
            return x @ self.codes.T.to(x.dtype) / 50

    model = adapted()
    for layer in [x for x in model.modules() if isinstance(x, peft.tuners.lora.Linear)]:
        layer.base_layer = Int8(layer.base_layer)
    assert_stocks(model)
    assert fused("LoRA adapter") == {None: 14}


@pytest.mark.parametrize("mode", ["reentrant", "plain", "selective"])
def test_checkpointing(mode):
    model = adapted(lora_dropout=0.2)
    options = {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        options["context_fn"] = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    model.gradient_checkpointing_enable(options)
    assert_stocks(model)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "bert"])
def test_a_full_fine_tune_is_as_accurate_as_stock(family):
    model = tiny(family, torch.bfloat16).eval()
    assert_as_accurate_as_stock(model, tokens(), ours=running_as(ops=(*FUSED_OPS, "gemm")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_full_fine_tune_under_autocast_with_biases_and_frozen_layers(dtype):
    model = tiny(dtype=dtype, attention_bias=True, mlp_bias=True)
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(False)
    assert_as_accurate_as_stock(model, tokens(), BF16, torch.bfloat16, running_as(ops=OPS))


def saved_widths(model, scope):
    """Of the activations that the graph holds."""
    with scope:
        hidden = model.model(tokens()).last_hidden_state  # The node of an autograd function needs its result.
    pending, seen, kept = [hidden.grad_fn], set(), {}
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
            own = [getattr(node, name) for name in dir(node) if name.startswith(("_saved", "saved_tensors"))]
            for x in torch.utils._pytree.tree_leaves(own):
                if isinstance(x, torch.Tensor) and x.grad_fn:
                    kept[x.data_ptr()] = x.numel() // tokens().numel()
    return list(kept.values())


def test_the_gates_product_and_the_norms_results_are_not_saved():
    model = tiny(layers=1, intermediate_size=80)
    before, after = (saved_widths(model, running_as(ops=ops)) for ops in (OPS[1:], OPS))
    assert (before.count(80), after.count(80)) == (3, 2)
    assert before.count(32) - after.count(32) == 2


def test_products_too_small_to_hide_the_host_run_one_by_one_on_a_device(monkeypatch):
    model = tiny(layers=1, intermediate_size=80)
    monkeypatch.setattr(choices, "current_policy", lambda: Policy(weighs_speed=True))
    assert saved_widths(model, running_as(ops=OPS)).count(80) == 3
    assert fused("projections of one input") == {"too small to gain, so they run one by one": 2}
    assert fused("gated activation") == {None: 1}
    assert_stocks(model)


def test_dropout_saves_its_masks_and_no_input():
    model = adapted(lora_dropout=0.2, settings={"layers": 1, "intermediate_size": 80}).get_base_model()
    assert saved_widths(model, running_as(ops=OPS)).count(80) == 2


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.narrow, self.widen = nn.Linear(8, 6), nn.Linear(8, 2, False), nn.Linear(2, 6, False)

    def forward(self, x):
        return self.main(x) + 3 * self.widen(self.narrow(nn.functional.dropout(x, 0.4)))


def test_an_adapter_of_any_name_is_fused_and_differentiates_twice_through_its_dropout():
    def derivatives():
        torch.manual_seed(0)
        learned = [x := Tensors()(2, 3, 8, grad=True), *layer.parameters()]
        loss = layer(x).pow(3).sum()
        first = torch.autograd.grad(loss, learned, retain_graph=True)
        again = torch.autograd.grad(loss, learned, create_graph=True)
        return first, again, torch.autograd.grad(sum(x.square().sum() for x in again), learned)

    layer = LowRank().to(DEVICE)
    wanted = derivatives()
    with running_as(ops=OPS):
        torch.testing.assert_close(derivatives(), wanted, rtol=1e-4, atol=1e-3)
    assert fused("LoRA adapter") == {None: 1}


def test_a_fusion_leaves_a_packs_op_to_the_pack():
    class Gate(nn.Module):
        def forward(self, x):
            return nn.functional.silu(x) * x.cos()

    layer, x, silu = Gate(), Tensors()(2, 8), catalog.OPS["silu"]
    silu.providers.insert(0, Provider("mine", silu.planner, from_pack=True, overloads=("silu",)))
    try:
        with running_as(ops=(*OPS, "silu")) as witness:
            layer(x)
        assert witness.kernels == ["map_silu"]
        assert fused("gated activation") == {"the pack mine provides its silu; exclude that op to fuse": 1}
        with running_as(ops=OPS) as witness:
            layer(x)
        assert witness.kernels == ["map_gated"]
    finally:
        del silu.providers[0]


def test_a_second_derivative_and_a_second_backward_pass():
    def derivatives(model):
        model.set_attn_implementation("eager")
        learned = [x for x in model.parameters() if x.requires_grad]
        loss = model(tokens()).logits.square().mean()
        first = torch.autograd.grad(loss, learned, retain_graph=True)
        again = torch.autograd.grad(loss, learned, create_graph=True)
        return first, again, torch.autograd.grad(sum(x.square().sum() for x in again), learned)

    for model in (tiny(layers=1), adapted()):
        wanted = derivatives(copy.deepcopy(model))
        with running_as(ops=OPS, strict=False):
            got = derivatives(model)
        for ours, stock in zip(got, wanted, strict=True):
            scale = max(float(x.detach().abs().max()) for x in stock)
            torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-4 * scale)


@pytest.mark.parametrize("learns", [False, True])
def test_a_result_that_is_unused_frozen_or_overwritten_is_as_in_pytorch(learns):
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(8, 8) for _ in "abc")

        def forward(self, x):
            return self.a(x), self.b(x), self.c(x), x.sigmoid()

    def run(layer):
        a, _, c, _ = layer(x := Tensors()(2, 3, 8, grad=learns))
        a.mul_(2).sum().backward()
        return [c.requires_grad, x.grad, *(x.grad for x in layer.parameters())]

    layer = Three().to(DEVICE)
    layer.c.requires_grad_(False)
    wanted = run(copy.deepcopy(layer))
    with running_as(ops=OPS):
        torch.testing.assert_close(run(layer), wanted)
    assert fused("projections of one input") == {None: 1}


def test_a_counter_of_operations_sees_every_product():
    def operations(scope):
        with scope, FlopCounterMode(display=False) as counter:
            model(tokens()).logits.sum().backward()
        return counter.get_total_flops()

    model = adapted()
    assert operations(running_as(ops=OPS)) == operations(contextlib.nullcontext())


def test_cast_adapters_may_be_updated_before_their_backward_pass():
    def gradients():
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(tiny(layers=1), config)
        trained = [x for x in model.parameters() if x.requires_grad]
        for _ in range(2):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(tokens(), labels=tokens()).loss
        with torch.no_grad():
            torch._foreach_zero_(trained)
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, trained)])

    wanted = gradients()
    with running_as(ops=("gemm",), strict=False):
        got = gradients()
    assert account.summary().sites["LoRA adapter"] == {None: 7}
    assert (got - wanted).norm() < 0.05 * wanted.norm()
