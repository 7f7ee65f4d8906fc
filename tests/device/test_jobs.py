"""Scripts as people write them, at real widths: each runs on stock PyTorch, and then under `enable()`."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed import fsdp
from torch.optim.optimizer import register_optimizer_step_pre_hook

import flag_gems
from flag_gems.runtime import stats
from tests.device.scenario import (
    HAS_DEVICE,
    HEADS,
    HIDDEN,
    LENGTH,
    VOCABULARY,
    assert_ran,
    assert_within,
    autocast,
    batch,
    decoder,
    never_tiny,
    normal,
    size,
    with_lora,
)
from tests.fusion.handwritten import Decoder
from tests.fusion.test_post_training import numbers_tokenizer
from tests.harness import DEVICE
from tests.replay.conftest import recorder  # noqa: F401  With it, every layer that can replay does.

STEPS = size(7, 2)
LOOSE = 3
"""For jobs with a discrete choice, such as a router's, that flips on near ties."""


def assert_trains_as_stock(job, *ops, slack=1):
    """`job` gives its losses. The gradients are those of its last step, by when layers replay."""

    def run():
        last = []

        def note(optimizer, *_):
            gradients = (x.grad for group in optimizer.param_groups for x in group["params"])
            last[:] = (_local(x).to("cpu", torch.float32, copy=True) for x in gradients if x is not None)

        torch.manual_seed(0)
        with register_optimizer_step_pre_hook(note):
            return job(), last

    stock_losses, stock_gradients = run()
    flag_gems.enable()
    losses, gradients = run()
    assert losses and losses == pytest.approx(stock_losses, rel=0.01 * slack, abs=5e-4 * slack)
    floor = 1e-3 * max(x.norm() for x in stock_gradients)  # A key's bias has only noise.
    errors = [
        (x - y).norm() / y.norm().clamp(min=floor) for x, y in zip(gradients, stock_gradients, strict=True)
    ]
    assert torch.stack(errors).max() <= 0.1 * slack
    assert_ran(*ops)
    assert not stats.turned_off


def _local(x):
    return x.to_local() if hasattr(x, "to_local") else x


def loop(model, loss_of=None, cast=None, scaler=None):
    """Default AdamW with clipping. Unless `loss_of` makes a step's loss, each batch has a new width."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    scaler, losses = scaler or torch.amp.GradScaler(DEVICE, enabled=False), []
    torch.manual_seed(1)
    for turn in range(STEPS):
        with autocast(cast):
            loss = loss_of(turn) if loss_of else model(**batch(turn, length=LENGTH - 7 * turn)).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


FAMILIES = {
    "qwen3_moe": {
        "num_experts": size(32, 4),
        "num_experts_per_tok": 4,
        "moe_intermediate_size": size(768, 32),
    },
    "gpt_oss": {
        "attention": "eager",
        "head_dim": 64,
        "intermediate_size": HIDDEN,
        "num_local_experts": 8,
        "sliding_window": size(128, 8),
    },
    "gemma3_text": {
        "head_dim": size(256, 32),
        "sliding_window": size(512, 8),
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_5_text": {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_on_padded_batches(family):
    slack = LOOSE if family in ("qwen3_moe", "gpt_oss") else 1
    gate = "experts" if family == "qwen3_moe" else "gated" if slack == 1 else "attention"
    assert_trains_as_stock(lambda: loop(decoder(family, **FAMILIES[family])), "rms_norm", gate, slack=slack)


def test_a_handwritten_model_under_autocast():
    def job():
        model = Decoder("nanoGPT", 2, HIDDEN, 2 * HIDDEN, HEADS, HEADS, VOCABULARY).to(DEVICE)

        def loss_of(turn):
            ids = batch(turn)["input_ids"]
            logits = F.linear(model(ids), model.embedding.weight) / HIDDEN
            return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())

        return loop(model, loss_of, torch.bfloat16)

    assert_trains_as_stock(job, "rms_norm", "rope", "attention")


def built(auto, config, dtype):
    with torch.device(DEVICE):
        return getattr(transformers, auto).from_config(config, dtype=dtype).train()


def test_an_encoder_with_local_and_global_attention():
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0
    )
    sizes = size({}, {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2})
    config = transformers.ModernBertConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **tokens, **sizes)
    assert_trains_as_stock(
        lambda: loop(built("AutoModelForMaskedLM", config, torch.float32), cast=torch.bfloat16),
        "rope",
        "gated",
    )


def test_a_vision_language_model_on_images_of_changing_sizes():
    sections = {"mrope_section": size([24, 20, 20], [6, 5, 5]), "mrope_interleaved": True}
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": 2 * HIDDEN,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS // 2,
        "head_dim": HIDDEN // HEADS,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6} | sections,
    }
    vision = {"depth": 2, "out_hidden_size": HIDDEN, "deepstack_visual_indexes": [0], "patch_size": 4}
    vision |= size({}, {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2})
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=5)

    def job():
        model = built("AutoModelForImageTextToText", config, torch.bfloat16)

        def loss_of(turn):
            inputs = batch(turn)
            sides = torch.randint(*size((8, 16), (1, 3)), (len(inputs["labels"]), 2), device=DEVICE)
            is_image = torch.arange(LENGTH, device=DEVICE) < sides.prod(1, keepdim=True)
            return model(
                input_ids=inputs["input_ids"].masked_fill(is_image, 5),
                labels=inputs["labels"].masked_fill(is_image, -100),
                attention_mask=inputs["attention_mask"],
                mm_token_type_ids=is_image.int(),
                pixel_values=normal(4 * int(is_image.sum()), 6 * 4**2),
                image_grid_thw=F.pad(2 * sides, (1, 0), value=1),
            ).loss

        return loop(model, loss_of)

    assert_trains_as_stock(job, "rms_norm", "gated")


@pytest.mark.parametrize(
    ("name", "depth"), [("vit_base_patch16_224", {"depth": 4}), ("convnext_tiny", {"depths": (1, 1, 2, 1)})]
)
@never_tiny
def test_a_vision_model_in_channels_last(name, depth):
    timm = pytest.importorskip("timm")

    def job():
        model = timm.create_model(name, drop_path_rate=0.1, **depth).to(
            DEVICE, memory_format=torch.channels_last
        )
        images = normal(32, 224, 224, 3, dtype=torch.float32).permute(0, 3, 1, 2)
        labels = torch.randint(1000, (32,), device=DEVICE)
        return loop(
            model, lambda _: F.cross_entropy(model(images), labels, label_smoothing=0.1), torch.bfloat16
        )

    assert_trains_as_stock(job, "adam_step")


def test_the_scripts_own_compiler_and_then_an_eager_evaluation():
    def job():
        torch.compiler.reset()
        model = decoder(layers=1)
        compiled = torch.compile(model, backend=size("inductor", "aot_eager"))
        losses = loop(model, lambda turn: compiled(**batch(turn)).loss)
        with torch.no_grad():
            return [*losses, model.eval()(**batch(99)).loss.item()]

    assert_trains_as_stock(job, "rms_norm")


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    for library in ("NCCL", "GLOO"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl" if HAS_DEVICE else "gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_with_a_loss_scaler(one_rank):
    def job():
        model = nn.parallel.DistributedDataParallel(
            decoder(dtype=torch.float32), gradient_as_bucket_view=True
        )
        return loop(model, cast=torch.float16, scaler=torch.amp.GradScaler(DEVICE, 1024.0))

    assert_trains_as_stock(job, "rms_norm", "rope", "gated")


def test_fsdp2_with_checkpoints_and_mixed_precision(one_rank):
    def job():
        model = decoder("phi3", torch.float32, sliding_window=size(511, 8))
        model.gradient_checkpointing_enable()
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return loop(model)

    assert_trains_as_stock(job, "rms_norm", "rope", "gated")


@never_tiny
def test_fsdp1_which_frees_parameters_with_no_hook(one_rank):
    def job():
        model = decoder(dtype=torch.float32)
        layers = fsdp.wrap.ModuleWrapPolicy([type(model.model.layers[0])])
        precision = fsdp.MixedPrecision(param_dtype=torch.bfloat16)
        return loop(
            fsdp.FullyShardedDataParallel(
                model, auto_wrap_policy=layers, use_orig_params=True, mixed_precision=precision
            )
        )

    assert_trains_as_stock(job, "rms_norm", "rope", "gated")


def trainer_settings(folder, **own):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    run = {"max_steps": STEPS, "logging_steps": 1, "learning_rate": 1e-7, "per_device_train_batch_size": 4}
    return {"output_dir": str(folder), "bf16": True, "use_cpu": not HAS_DEVICE} | quiet | run | own


def logged(trainer):
    trainer.train()
    return [
        line[name] for line in trainer.state.log_history for name in ("loss", "eval_loss") if name in line
    ]


def documents(count, longest):
    draws = random.Random(longest)
    return [draws.choices(range(3, 96), k=draws.randint(longest // 4, longest)) for _ in range(count)]


def texts(count, longest):
    return ["".join(f" w{token}" for token in document) for document in documents(count, longest)]


def test_the_trainer_with_accumulation_and_evaluation(tmp_path):
    rows = [
        {"input_ids": x, "attention_mask": [1] * len(x), "labels": [-100] * 3 + x[3:]}
        for x in documents(40, size(400, 24))
    ]
    own = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}

    def job():
        return logged(
            transformers.Trainer(
                decoder("qwen3", torch.float32, tie_word_embeddings=True),
                transformers.TrainingArguments(**trainer_settings(tmp_path, **own)),
                train_dataset=rows[4:],
                eval_dataset=rows[:4],
                data_collator=transformers.DataCollatorForSeq2Seq(numbers_tokenizer()),
            )
        )

    assert_trains_as_stock(job, "rms_norm", "rope", "gated", "cross_entropy")


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_a_trl_trainer(method, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    longest = size(400, 12)

    def job():
        if method == "SFT":
            model, columns = with_lora(decoder(), dropout=0.05), {"text": texts(64, longest)}
            own, others = {"packing": True, "max_length": 2 * longest}, {}
        else:
            model = decoder("qwen2", torch.float32)
            columns = {
                name: texts(16, longest // 3 + i) for i, name in enumerate(("prompt", "chosen", "rejected"))
            }
            own, others = {"learning_rate": 1e-7}, {"ref_model": copy.deepcopy(model).eval()}
        return logged(
            getattr(trl, f"{method}Trainer")(
                model,
                args=getattr(trl, f"{method}Config")(**trainer_settings(tmp_path, **own)),
                train_dataset=datasets.Dataset.from_dict(columns),
                processing_class=numbers_tokenizer(),
                **others,
            )
        )

    # DPO's loss is a difference of sums over hundreds of bf16 log-probabilities.
    assert_trains_as_stock(job, "rms_norm", "rope", "gated", slack=LOOSE if method == "DPO" else 1)


def test_generation_between_steps_sees_each_steps_weights():
    """As in GRPO, but greedy: one flipped sample would change all that follows."""

    def job():
        model = with_lora(decoder("qwen3", torch.float32))

        def loss_of(turn):
            prompt = batch(turn, length=LENGTH // 4, layout="left")
            del prompt["labels"]
            count = size(24, 2)
            ids = model.eval().generate(**prompt, min_new_tokens=count, max_new_tokens=count, use_cache=True)
            mask = F.pad(prompt["attention_mask"], (0, count), value=1)
            return model.train()(ids, mask, labels=F.pad(ids[:, -count:], (LENGTH // 4, 0), value=-100)).loss

        return loop(model, loss_of)

    assert_trains_as_stock(job, "rms_norm", "rope", "gated")


@pytest.mark.parametrize("offloading", [False, pytest.param(True, marks=never_tiny)])
def test_a_second_turn_continues_on_the_first_ones_cache(offloading):
    model = decoder("mistral", sliding_window=LENGTH // 2).eval()
    first, second = batch(layout="left"), batch(1, length=LENGTH // 4)["input_ids"]
    mask = F.pad(first["attention_mask"], (0, second.shape[1]), value=1)

    @torch.no_grad()
    def logits():
        cache = transformers.DynamicCache(config=model.config, offloading=offloading)
        model(first["input_ids"], first["attention_mask"], past_key_values=cache, use_cache=True)
        return model(second, mask, past_key_values=cache, use_cache=True).logits

    stock = logits()
    with flag_gems.use_gems():
        assert_within(0.05, logits(), stock)
    assert_ran("rms_norm")
