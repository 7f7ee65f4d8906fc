"""Whole steps at real sizes, with the device's own rounding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flag_gems
from tests.device.scenario import (
    BATCH,
    FUSED,
    HEADS,
    HIDDEN,
    INNER,
    VOCABULARY,
    assert_as_accurate,
    assert_ran,
    assert_step_as_accurate,
    assert_within,
    autocast,
    batch,
    decoder,
    in_fp32,
    normal,
    poison_free_memory,
    result_and_gradients,
    size,
    step,
    with_lora,
)
from tests.harness import DEVICE, every_dtype


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
def test_a_step(layout):
    assert_step_as_accurate(decoder(), batch(layout=layout))
    assert_ran(*FUSED, "attention_backward")


def test_a_step_with_every_op_ours():
    assert_step_as_accurate(decoder(layers=1), batch(layout="dense"), policy="triton")
    assert_ran(*FUSED, "attention_backward", "mm")


def test_a_step_with_a_window_and_caps():
    caps = {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 30.0}
    window = {"sliding_window": size(300, 20), "query_pre_attn_scalar": HIDDEN // HEADS}
    model = decoder("gemma2", attention="eager", **caps, **window)
    assert_step_as_accurate(model, batch(rows=2, layout="packed"))
    assert_ran("rms_norm", "attention_backward")


@pytest.mark.parametrize(
    ("rows", "length", "layout"),
    size([(3, 1025, "left"), (33, 127, "right"), (131, 17, "left"), (1100, 3, "dense")], [(2, 17, "left")]),
)
def test_a_step_of_odd_sizes(rows, length, layout):
    model = decoder(layers=1, vocab_size=VOCABULARY + 3, intermediate_size=INNER + 8)
    assert_step_as_accurate(model, batch(length, rows, length, layout), floor=3e-3)
    assert_ran(*FUSED)


def test_a_step_with_lora():
    assert_step_as_accurate(with_lora(decoder()), batch(), torch.bfloat16)
    assert_ran(*FUSED)


def test_checkpointed_dropout_keeps_pytorchs_draws():
    model = with_lora(decoder(), dropout=0.1)
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable()

    def seeded():
        torch.manual_seed(5)
        return step(model, batch(), torch.bfloat16), torch.rand(4, device=DEVICE)

    stock, next_draw = seeded()
    with flag_gems.use_gems():
        ours, our_next_draw = seeded()
    assert torch.equal(our_next_draw, next_draw)
    assert_within(0.05, ours, stock)
    assert_ran(*FUSED)


@pytest.mark.parametrize(("tokens", "used"), size([(3001, 16), (3001, 5), (1, 16)], [(9, 4)]))
def test_experts_that_are_empty_or_skewed(tokens, used):
    experts, chosen, inner = 16, 4, size(768, 32)
    ids = (torch.rand(tokens, used).topk(chosen).indices + (experts - used) // 2).to(DEVICE)

    def one_by_one(x, gate_up, down, weights):
        total = torch.zeros_like(x)
        for expert in range(experts):
            rows, places = torch.where(ids == expert)
            gate, up = (x[rows] @ gate_up[expert].T).chunk(2, -1)
            total = total.index_add(
                0, rows, (F.silu(gate) * up) @ down[expert].T * weights[rows, places, None]
            )
        return total

    matrices = normal(experts, 2 * inner, HIDDEN, std=0.02), normal(experts, HIDDEN, inner, std=0.02)
    inputs, upstream = (
        (normal(tokens, HIDDEN), *matrices, normal(tokens, chosen).abs()),
        normal(tokens, HIDDEN),
    )
    stock, exact = (result_and_gradients(one_by_one, inputs, upstream, x) for x in (None, torch.float64))
    poison_free_memory()
    ours = result_and_gradients(lambda *x: flag_gems.fused_experts_impl(*x, ids), inputs, upstream)
    assert_as_accurate(ours, stock, exact)
    assert_ran("experts")


@pytest.mark.parametrize(("policy", "ignored"), [("auto", 0.4), ("triton", 0.4), ("auto", 0.999)])
def test_the_fused_loss(policy, ignored):
    rows, width, classes = size((4500, 1024, 32003), (70, 32, 97))
    inputs = normal(rows, width), normal(classes, width, std=0.1)
    target = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100).to(DEVICE)
    target[-1] = classes - 1

    def unfused(x, weight):
        return F.cross_entropy((x @ weight.T).to(torch.promote_types(x.dtype, torch.float32)), target)

    stock, exact = (result_and_gradients(unfused, inputs, dtype=x) for x in (None, torch.float64))
    poison_free_memory()
    with flag_gems.use_gems(policy=policy):
        ours = result_and_gradients(lambda *x: flag_gems.linear_cross_entropy(*x, target), inputs)
    assert_as_accurate(ours, stock, exact, 2e-4)
    assert_ran("cross_entropy")


@every_dtype
def test_adam_rounds_no_worse_than_cudas_own(dtype):
    shapes = size([(2048, 2048), (1,), (7, 9), (4097, 1023), (0,), *[(2048,)] * 70], [(33, 7), (1,), (0,)])
    first = [normal(*shape, dtype=dtype, std=0.02) for shape in shapes]
    gradients = [[normal(*shape, dtype=dtype, std=0.1) for shape in shapes] for _ in range(size(10, 4))]
    gradients[2][1] = None

    def trained(dtype):
        parameters = [nn.Parameter(x.to(dtype, copy=True)) for x in first]
        optimizer = torch.optim.AdamW(parameters, eps=1e-4, foreach=True)
        for count, of_step in enumerate(gradients):
            optimizer.param_groups[0]["lr"] = 1e-3 * count
            for parameter, gradient in zip(parameters, of_step, strict=True):
                parameter.grad = None if gradient is None else gradient.to(dtype, copy=True)
            optimizer.step()
        moments = {name: [optimizer.state[x][name] for x in parameters] for name in ("exp_avg", "exp_avg_sq")}
        lists = moments | {"parameters": parameters}
        return {name: torch.cat([x.flatten() for x in tensors]) for name, tensors in lists.items()}

    stock, exact = trained(dtype), trained(torch.float64)
    with flag_gems.use_gems():
        ours = trained(dtype)
    assert_as_accurate(ours, stock, exact, 1e-8)
    assert_ran("adam_step")


def test_the_loss_scaler_skips_the_steps_that_it_does_on_stock():
    def trained(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        scaler = torch.amp.GradScaler(DEVICE, 2.0**36, backoff_factor=1 / 16)
        losses, scales = [], []
        for seed in range(size(12, 3)):
            with autocast(torch.float16):
                loss = model(**batch(seed)).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.detach())
            scales.append(scaler.get_scale())
        return torch.stack(losses), scales

    model = decoder(dtype=torch.float32, layers=1)
    stock_losses, stock_scales = trained(copy.deepcopy(model))
    with flag_gems.use_gems():
        losses, scales = trained(model)
    assert scales == stock_scales and all(x.isfinite().all() for x in model.parameters())
    assert_within(2e-3, losses, stock_losses)
    assert_ran(*FUSED)


def test_decoding_left_padded_prompts_past_a_window():
    model = decoder("mistral", sliding_window=size(256, 20), use_cache=True).eval()
    prompt = batch(length=size(2000, 30), layout="left")
    following = torch.randint(3, VOCABULARY, (size(80, 2), BATCH, 1), device=DEVICE)

    @torch.inference_mode()
    def decoded(model):
        mask = prompt["attention_mask"]
        output = model(prompt["input_ids"], mask, (mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=1)
        logits = [output.logits]
        for tokens in following:
            mask = F.pad(mask, (0, 1), value=1)
            output = model(tokens, mask, mask.sum(1, keepdim=True) - 1, output.past_key_values)
            logits.append(output.logits)
        return {"prompt": logits[0], "following": torch.cat(logits[1:], 1)}

    stock, exact = decoded(model), decoded(in_fp32(model))
    with flag_gems.use_gems():
        runs = [decoded(model), decoded(model)]
    for ours in runs:
        assert_as_accurate(ours, stock, exact)
    assert_ran("rms_norm", "attention")
