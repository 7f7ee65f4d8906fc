"""`precision="fp8"` at real widths: the chip's own conversions and sums, cuBLAS, CUDA graphs and memory."""

import pytest
import torch

import flag_gems
from flag_gems.ops.fp8 import linear
from flag_gems.ops.fp8.rows import quantize_rows
from flag_gems.runtime import stats
from tests.device.scenario import (
    HIDDEN,
    LENGTH,
    assert_ran,
    assert_within,
    batch,
    decoder,
    never_tiny,
    normal,
    poison_free_memory,
    size,
    step,
    with_lora,
)
from tests.fusion.test_fp8 import SITE
from tests.fusion.test_quantized_layers import fused
from tests.ops.test_quantized import needs_fp8
from tests.replay.conftest import recorder  # noqa: F401  With it, every layer that can replay does.
from tests.replay.scripts import outcomes

pytestmark = needs_fp8
BF16 = torch.bfloat16
# Every token takes every expert, so that no router's near tie flips.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": size(768, 32)}
MODELS = {
    "full": (decoder, None, 14),
    "fp32 weights": (lambda: decoder(dtype=torch.float32), BF16, 14),
    "LoRA": (lambda: with_lora(decoder()), BF16, 14),
    "experts": (lambda: decoder("qwen3_moe", **EXPERTS), None, 10),
}


def in_fp8(**options):
    return flag_gems.use_gems(precision="fp8", **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_near_stocks(name):
    build, cast, sites = MODELS[name]
    model, inputs = build(), batch(layout="dense")
    wanted = step(model, inputs, cast)
    with in_fp8(replay=False):
        poison_free_memory()
        got = step(model, inputs, cast)
    assert_within(0.01, got["loss"], wanted["loss"])
    assert_within(0.35, got, wanted)
    assert_ran("fp8_norm", "fp8_transpose", "fp8_experts" if name == "experts" else "fp8_gated_backward")
    assert fused()[SITE] == sites and not stats.turned_off


@never_tiny
@pytest.mark.parametrize("name", ["full", "LoRA"])
def test_graphs_give_the_eager_steps_values_and_see_a_changed_weight(name):
    build, cast, _ = MODELS[name]

    def steps(replay):
        model = build()
        with in_fp8(replay=replay, unpad=False):
            for turn in range(7):
                if turn == 5:
                    model.get_decoder().layers[0].mlp.up_proj.weight.data.neg_()
                yield step(model, batch(turn, length=1024, layout="dense"), cast)

    for wanted, got in zip(list(steps(False)), list(steps(True)), strict=True):
        assert_within(0.15, got, wanted)
    assert outcomes()["replayed"] >= 4 and not stats.turned_off


def test_a_weights_gradient_keeps_a_long_sum_of_one_sign():
    grad, x = (normal(size(16384, 256), size(1024, 32)).abs() for _ in range(2))
    layer = linear.Fp8Layer(BF16, keeps_weight=False)
    with in_fp8():
        got = layer.grad_weight(layer.prepare_grad(grad), quantize_rows(x), x)
    assert_within(0.02, got, grad.float().T @ x.float())


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_the_loss(fault):
    model, inputs = decoder(), batch(layout="dense")
    with in_fp8():
        assert step(model, inputs)["loss"].isfinite()
        model.model.layers[1].mlp.down_proj.weight.data[3, HIDDEN // 2] = fault
        assert step(model, inputs)["loss"].isnan()


@never_tiny
def test_less_is_held_for_the_backward_pass_and_a_byte_for_each_frozen_weight():
    model, ids = with_lora(decoder()), batch(length=2 * LENGTH, layout="dense")["input_ids"]

    def held(**options):
        """By the weights, and by the activations."""
        start = torch.cuda.memory_allocated()
        with flag_gems.use_gems(replay=False, **options), torch.autocast("cuda", BF16):
            model.get_decoder()(ids)
            before = torch.cuda.memory_allocated()
            result = model.get_decoder()(ids)
            return before - start, torch.cuda.memory_allocated() - before, result

    held(precision="fp8")  # cuBLAS allocates its workspaces.
    (_, plain), (copies, ours) = held()[:2], held(precision="fp8")[:2]
    frozen = sum(x.numel() for name, x in model.named_parameters() if "base_layer" in name)
    assert ours < 0.9 * plain and frozen <= copies < 1.05 * frozen
