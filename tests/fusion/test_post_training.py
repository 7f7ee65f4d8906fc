"""TRL's trainers beside stock PyTorch, and the example that builds DPO and GRPO by hand."""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import flag_gems
from flag_gems.fusion import account
from flag_gems.fusion.unpadding.call import TOO_LITTLE
from tests.harness import DEVICE, running_as
from tests.models import VOCABULARY, tiny, tokens
from tests.unpadding.scripts import SKIPPED, outcomes

OPS = ("gemm", "gated", "rms_norm", "rope", "attention", "cross_entropy")


def test_the_example_matches_whole_logits_on_our_kernels():
    runpy.run_path(str(Path(__file__).parents[2] / "examples/post_training.py"), run_name="__main__")
    counts = flag_gems.stats()
    assert counts["cross_entropy_in_place"].triton == 2 and not any(x.reasons for x in counts.values())


def numbers_tokenizer():
    import tokenizers

    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{i}": i for i in range(3, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def text(length, seed):
    return "".join(f" w{x}" for x in tokens(1, length, seed)[0].tolist())


def variety(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def trained(method, folder, scope):
    """Each step's loss and gradient norm, and the parameters that learned."""
    import datasets
    import peft
    import trl

    prompts = [{"prompt": text(length, i)} for i, length in enumerate([2, 12, 24, 44])]
    rows, settings, options = {
        "SFT": ([x | {"completion": text(5, i)} for i, x in enumerate(prompts)], {}, {}),
        "DPO": (
            [x | {"chosen": text(5, i), "rejected": text(3, 9 + i)} for i, x in enumerate(prompts)],
            {},
            {},
        ),
        "GRPO": (
            prompts,
            {"num_generations": 2, "max_completion_length": 4, "per_device_train_batch_size": 4},
            {"reward_funcs": variety},
        ),
    }[method]
    common = {"per_device_train_batch_size": 2, "max_steps": 2, "logging_steps": 1, "learning_rate": 1e-2}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    plain = {"use_cpu": DEVICE == "cpu", "bf16": False, "optim": "sgd"}
    model = tiny(layers=1)
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=getattr(trl, f"{method}Config")(str(folder), **common | quiet | plain | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=numbers_tokenizer(),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False),
        **options,
    )
    with scope:
        trainer.train()
    log = [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line]
    return trainer, [torch.tensor(log), *(x for x in model.parameters() if x.requires_grad)]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_a_trl_trainer_learns_what_it_does_on_stock_also_with_its_padding_skipped(method, tmp_path):
    pytest.importorskip("trl")
    _, wanted = trained(method, tmp_path, contextlib.nullcontext())
    _alive, got = trained(method, tmp_path, running_as(ops=OPS, strict=False))
    assert (wanted[0][:, 1] > 0).all()
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)
    sites, counts = account.summary().sites, flag_gems.stats()
    assert counts["rope_backward"].triton == 2
    assert sites["LoRA adapter"] == {None: 7} and sites["RoPE"] == {None: 1}
    assert counts["programmable_attention_backward"].triton == 2
    assert not counts["cross_entropy"].triton  # TRL's own head.

    flag_gems.reset_stats()
    _, got = trained(method, tmp_path, flag_gems.use_gems(include=["attention"], unpad=True))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)
    assert outcomes().keys() <= {SKIPPED, TOO_LITTLE} and outcomes()[SKIPPED] >= 2
