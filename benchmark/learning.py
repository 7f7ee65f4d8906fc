"""Fine-tunes SmolLM2-135M on Python's documentation in bf16 and in FP8, and draws the curves.

    python -m benchmark.learning [lora] [full]

With a GPU it runs our kernels. The interpreter would take days, so on the CPU each op runs its reference,
which tests/ops/test_fp8.py holds the kernels to.
"""

import argparse
import contextlib
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor

import flag_gems
from benchmark.plots import save
from flag_gems.runtime import calls

MODEL = "HuggingFaceTB/SmolLM2-135M"
RESULTS = Path(__file__).parent / "results" / "learning"
CURVES = Path(__file__).parents[1] / "docs" / "fp8-learning.svg"
STEPS, LENGTH = 30, 256
HELD_OUT_ROWS, EVALUATION_STEPS = {"lora": 32, "full": 6}, {"lora": 15, "full": 10}
RATES = {"lora": 1e-3, "full": 1e-4}
_OPS = ("gemm", "gated", "rms_norm")


def texts(method: str) -> tuple[Tensor, Tensor]:
    """Rows to train on, and rows to hold out. Topics repeat paragraphs, so each is taken once."""
    paragraphs = dict.fromkeys(x for topic in topics.values() for x in topic.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, model_max_length=2**20)
    tokens = tokenizer("\n\n".join(paragraphs), return_tensors="pt").input_ids[0]
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH).to(flag_gems.device)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[:STEPS], rows[-HELD_OUT_ROWS[method] :]


def model_for(method: str) -> Any:
    """Under autocast: fp32 adapters on a bf16 base, or fp32 weights."""
    dtype = torch.bfloat16 if method == "lora" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(flag_gems.device)
    torch.manual_seed(0)
    options = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return (peft.get_peft_model(model, options) if method == "lora" else model).train()


def loss_of(model: Any, rows: Tensor) -> Tensor:
    with torch.autocast(flag_gems.device, torch.bfloat16):
        return model(rows, labels=rows, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: Any, rows: Tensor) -> float:
    return torch.stack([loss_of(model, x) for x in rows.split(8)]).mean().item()


def first_gradient(model: Any, row: Tensor) -> Tensor:
    trained = [x for x in model.parameters() if x.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss_of(model, row[None]), trained)])


def fine_tune(method: str, precision: str | None, training: Tensor, held_out: Tensor) -> tuple[Any, Tensor]:
    """The losses, and the first gradient. With no precision it is stock PyTorch."""
    model = model_for(method)
    optimizer = torch.optim.AdamW(
        [x for x in model.parameters() if x.requires_grad], RATES[method], fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda x: min((x + 1) / 3, 1 - x / STEPS))
    with flag_gems.use_gems(include=_OPS, precision=precision) if precision else contextlib.nullcontext():
        gradient = first_gradient(model, training[0])
        losses: dict[str, Any] = {"training": [], "held out": {0: held_out_loss(model, held_out)}}
        for step, row in enumerate(training, 1):
            (loss := loss_of(model, row[None])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses["training"].append(loss.item())
            if step % EVALUATION_STEPS[method] == 0:
                losses["held out"][step] = held_out_loss(model, held_out)
                print(method, precision or "bf16", step, losses["held out"][step], flush=True)
    if precision:
        flag_gems.report()
        losses["held out in bf16"] = held_out_loss(model, held_out)
    return losses, gradient


@contextlib.contextmanager
def at_the_cpus_speed() -> Iterator[None]:
    """Ops run their references, and bf16 matmuls go through fp32, which gives a GPU's rounding too."""

    def reference(op: Any, args: Any, kwargs: Any = calls.NO_KEYWORDS, *_: Any, **__: Any) -> Any:
        op.counter.reasons["its reference stands for it"] += 1
        return torch.autocast("cpu", enabled=False)(lambda _: op.reference(*args, **kwargs)), None

    def addmm(start: Tensor, a: Tensor, b: Tensor, *, out: Tensor | None = None, **factors: float) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            sums = torch.baddbmm(start.float(), a.float()[None], b.float()[None], **factors)[0]
        return sums.to(a.dtype, copy=True) if out is None else out.copy_(sums)

    def mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
        return addmm(a.new_zeros(()), a, b, beta=0, out=out)

    library = torch.library.Library("aten", "IMPL")
    for name, function in {"mm": mm, "mm.out": mm, "addmm": addmm, "addmm.out": addmm}.items():
        library.impl(name, function, "CPU")
    with mock.patch.object(calls, "prepare", reference):
        yield


def measure(method: str) -> dict[str, Any]:
    rows = texts(method)
    (stock, wanted), (ours, got) = (fine_tune(method, precision, *rows) for precision in (None, "fp8"))
    device = "the CPU, by the ops' references" if flag_gems.device == "cpu" else torch.cuda.get_device_name()
    return {
        "on": f"{device}, torch {torch.__version__}, Python {platform.python_version()}",
        "first gradient's error": ((got - wanted).double().norm() / wanted.double().norm()).item(),
        "bf16": stock,
        "fp8": ours,
    }


def draw() -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    for (losses, gaps), method in zip(figure.subplots(2, 2, sharex=True, sharey="row").T, RATES, strict=True):
        found = json.loads((RESULTS / f"{method}.json").read_text())
        for side, colour in (("bf16", "C0"), ("fp8", "C1")):
            held_out = found[side]["held out"]
            losses.plot(range(STEPS), found[side]["training"], colour, alpha=0.4, label=f"{side}, training")
            losses.plot([*map(int, held_out)], [*held_out.values()], f"{colour}o-", label=f"{side}, held out")
        for first, second, style in zip(losses.lines[:2], losses.lines[2:], ("C7", "ko-"), strict=True):
            (steps, bf16), (_, fp8) = first.get_data(orig=False), second.get_data(orig=False)
            gaps.plot(steps, 100 * (fp8 / bf16 - 1), style)
        losses.set(title={"lora": "LoRA", "full": "Full fine-tuning"}[method], ylabel="loss")
        gaps.set(xlabel="step", ylabel="FP8 over bf16, %")
        gaps.grid(color="0.9")
    figure.legend(*losses.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    save(figure, CURVES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", choices=RATES, help="with none, only the curves are drawn")
    RESULTS.mkdir(exist_ok=True)
    with at_the_cpus_speed() if flag_gems.device == "cpu" else contextlib.nullcontext():
        for method in parser.parse_args().methods:
            (RESULTS / f"{method}.json").write_text(json.dumps(measure(method), indent=1) + "\n")
    draw()


if __name__ == "__main__":
    main()
