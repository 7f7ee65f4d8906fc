import copy
import functools
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import flag_gems
from tests.harness import DEVICE, Tensors, assert_accurate, running_as
from tests.models import FUSED_OPS, assert_as_accurate_as_stock, batch_for, errors, step, tiny, tokens, train

LAYERS = 2
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A kernel that is fast and wrong is worth less than one that is slow and right."
DECODERS = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"]
FAMILIES = [*DECODERS, "gpt2", "bert"]
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def assert_whole_model_on_triton(layers, attention="attention"):
    stats = flag_gems.stats()
    for name, calls in {attention: layers, "rope": layers, "rms_norm": 2 * layers + 1}.items():
        assert (stats[name].triton, stats[f"{name}_backward"].triton) == (calls, calls)
    assert stats["mm"].triton >= 3 * 7 * layers + 2
    assert not any(record.native for record in stats.values())


@both_dtypes
def test_a_llama_step_matches_pytorch(dtype):
    assert_as_accurate_as_stock(tiny(dtype=dtype), tokens())
    assert_whole_model_on_triton(LAYERS)


def test_a_padded_batch_under_autocast_matches_pytorch():
    padding = torch.ones(2, 12, dtype=torch.long, device=DEVICE)
    padding[0, :5] = 0
    autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
    assert_as_accurate_as_stock(tiny(), tokens(), autocast, torch.bfloat16, attention_mask=padding)
    assert_whole_model_on_triton(LAYERS, "programmable_attention")


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_on_triton(reentrant):
    model = tiny(layers=1)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_accurate_as_stock(model, tokens())
    assert (flag_gems.stats()["attention"].triton, flag_gems.stats()["gated"].triton) == (2, 2)


def test_enable_gives_a_sliding_window_to_our_attention():
    assert_as_accurate_as_stock(tiny("mistral", layers=1, sliding_window=4), tokens())
    assert (flag_gems.stats()["programmable_attention"].triton, flag_gems.stats()["attention"].triton) == (
        1,
        0,
    )


def fused_adds(ran):
    norms = [
        x for x in ran.launches if x.kernel.fn.__name__ == "norm" and x.arguments["residual"] is not None
    ]
    return len(norms)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma", "qwen2_moe", "qwen3_moe"])
def test_each_family_gets_every_fusion_that_it_has_a_place_for(family):
    model, ids = tiny(family, layers=1), tokens()
    wanted = step(model, ids)
    with running_as(ops=[*FUSED_OPS, "gelu"]) as ran:
        got = step(model, ids)
    for ours, theirs in zip(got, wanted, strict=True):
        # A key's bias has no gradient but rounding.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * float(theirs.abs().max()) + 1e-7)
    stats = flag_gems.stats()
    assert stats["cross_entropy_in_place"].triton == 1
    assert fused_adds(ran) == (2 if family == "bert" else 1)
    if family in ("gpt2", "bert"):
        assert stats["gelu"].triton == (2 if family == "bert" else 1)
    else:
        assert stats["rms_norm"].triton == sum("Norm" in type(layer).__name__ for layer in model.modules())
        assert (stats["rope"].triton, stats["gated"].triton) == (1, 2 if family == "qwen2_moe" else 1)


@pytest.mark.slow
@both_dtypes
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_follows_pytorchs_loss_curve(family, dtype):
    model = tiny(family, dtype, layers=1)
    batches = [batch_for(model, seed=number % 2) for number in range(20)]
    wanted = train(copy.deepcopy(model), batches)
    with running_as(ops=[*FUSED_OPS, "gelu"]):
        got = train(model, batches)
    assert flag_gems.stats()["cross_entropy_in_place"].triton == 20
    assert wanted[-1] < 0.8 * wanted[0]
    # In bf16 each update is rounded, and that alone moves a curve by about a step of the dtype.
    assert got == pytest.approx(wanted, abs=(1e-4 if dtype == torch.float32 else 2e-2) * wanted[0])


def test_generation_picks_the_same_tokens():
    generate = functools.partial(
        tiny().eval().generate, tokens(1, 5), max_new_tokens=4, min_new_tokens=4, do_sample=False
    )
    wanted = generate()
    with running_as(ops=FUSED_OPS):
        assert torch.equal(generate(), wanted)
    assert flag_gems.stats()["attention"].triton == 4 * LAYERS


def test_a_patched_llama_compiles_whole():
    model, ids = tiny(), tokens()
    wanted = step(model, ids, use_cache=False)
    with running_as(ops=FUSED_OPS):
        got = step(torch.compile(model, backend="aot_eager", fullgraph=True), ids, use_cache=False)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs.cpu().double(), roundings=16)
    assert flag_gems.stats()["attention"].triton == LAYERS
    assert not flag_gems.stats()["rms_norm"].triton  # The compiler fuses those itself.


def test_hooks_see_tensors_and_a_hooked_child_is_still_called():
    model, seen = tiny(layers=1), []
    for layer in model.modules():
        layer.register_forward_hook(lambda layer, _, result: seen.append((layer, result)))
    step(model, tokens())
    wanted, seen[:] = list(seen), []
    with running_as(ops=FUSED_OPS):
        step(model, tokens())
    assert [layer for layer, _ in seen] == [layer for layer, _ in wanted]
    for (_, ours), (_, theirs) in zip(seen, wanted, strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert flag_gems.stats()["rms_norm"].triton == 3


def test_lora_adapters_get_their_gradients():
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules=["q_proj", "gate_proj", "up_proj"], init_lora_weights=False)
    assert_as_accurate_as_stock(peft.get_peft_model(tiny(layers=1), adapters), tokens())
    stats = flag_gems.stats()
    assert (
        stats["gated"].triton,
        stats["cross_entropy_in_place"].triton,
        stats["accumulate_product"].triton,
    ) == (1, 1, 0)


def test_an_adapter_on_the_output_layer_is_not_bypassed():
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    assert_as_accurate_as_stock(peft.get_peft_model(tiny(layers=1), adapters), tokens())
    assert flag_gems.stats()["cross_entropy_in_place"].triton


def test_tied_weights_get_both_gradients():
    assert_as_accurate_as_stock(tiny(layers=1, tie_word_embeddings=True), tokens())


def trainer_losses(model, folder, rows, **settings):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        folder,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
        dataloader_pin_memory=False,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line]


def assert_trainer_matches(model, folder, rows, tolerance, **settings):
    wanted = trainer_losses(copy.deepcopy(model), folder, rows, **settings)
    with running_as(ops=FUSED_OPS):
        got = trainer_losses(model, folder, rows, **settings)
    torch.testing.assert_close(torch.tensor(got), torch.tensor(wanted), rtol=tolerance, atol=0)
    assert flag_gems.stats()["cross_entropy_in_place"].triton == len(rows)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.slow
def test_trainer_accumulates_gradients_over_uneven_batches(tmp_path, bf16):
    # Uneven counts of labels tell a mean of means from the mean that Trainer asks for.
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < 2 * i, -100)}
        for i, ids in enumerate(tokens(4).cpu())
    ]
    settings = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "bf16": bf16,
    }
    assert_trainer_matches(tiny(layers=1), tmp_path, rows, 2e-2 if bf16 else 1e-4, **settings)


def patched_attributes(model):
    classes = (modeling_llama.LlamaRMSNorm,)
    hooks = torch.nn.modules.module._global_module_registration_hooks
    return (
        [x.forward for x in classes],
        torch.nn.Module._compiled_call_impl,
        dict(hooks),
        [set(vars(x)) for x in model.modules()],
    )


def test_disable_puts_the_layers_back():
    model = tiny(layers=1)
    model(tokens())
    before = patched_attributes(model)
    flag_gems.enable()
    model(tokens())
    assert not any(a == b for a, b in zip(before, patched_attributes(model), strict=True))
    kept_by_a_hook = model.model.norm.forward
    flag_gems.disable()
    flag_gems.reset_stats()
    assert patched_attributes(model) == before
    kept_by_a_hook(Tensors()(2, 32))
    assert not flag_gems.stats()


def test_models_false_and_selections_leave_layers_alone():
    model = tiny(layers=1)
    with flag_gems.use_gems(models=False, include=FUSED_OPS):
        model(tokens())
    assert not flag_gems.stats().keys() & {"rope", "rms_norm", "gated"}
    with flag_gems.use_gems(exclude=["apply_rotary_pos_emb"]):
        model(tokens())
    assert flag_gems.stats().keys() & {"rope", "rms_norm"} == {"rms_norm"}


@pytest.mark.slow
def test_transformers_may_be_imported_after_enable():
    script = """
import sys, torch, flag_gems
flag_gems.enable(policy="triton")
assert "transformers" not in sys.modules
from transformers.models.llama.modeling_llama import LlamaRMSNorm
LlamaRMSNorm(8).to(flag_gems.device, torch.bfloat16)(torch.ones(2, 8, device=flag_gems.device).bfloat16())
assert flag_gems.stats()["rms_norm"].triton == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_real_checkpoint_matches_pytorch(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=dtype).to(DEVICE)
    ids = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(TEXT, return_tensors="pt").input_ids
    ours, stock = errors(model, ids.to(DEVICE))
    # Among 274 tensors, one's error is always small by luck: tensor by tensor, PyTorch's own attention
    # backends differ sixfold. So the logits, the typical tensor and the worst one are compared.
    assert ours[0] <= 1.5 * stock[0]
    assert (ours / stock).median() <= 1.5
    assert ours.max() <= 3 * stock.max()
    assert_whole_model_on_triton(model.config.num_hidden_layers)


@pytest.mark.slow
def test_a_trainer_fine_tune_of_a_real_checkpoint_matches_pytorch(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).to(DEVICE)
    ids = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(TEXT, return_tensors="pt").input_ids[0]
    rows = [{"input_ids": ids, "labels": ids}] * 2
    assert_trainer_matches(model, tmp_path, rows, 1e-3, per_device_train_batch_size=1, max_steps=2)
