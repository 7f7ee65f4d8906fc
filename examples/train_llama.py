"""Trains a Llama twice from the same weights, with stock PyTorch and under flag_gems.enable().

By default the model is small, starts from random weights and learns the bytes of Python's own manual, so
nothing is downloaded. `--model NAME` fine-tunes a checkpoint from a model hub or a folder instead.
"""

import argparse
import contextlib
import copy
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import flag_gems

SMALL_LLAMA = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
)
WARM_STEPS, TIMED_STEPS = 3, 10
TOLERANCE = {"float32": 0.01, "bfloat16": 0.05}
"""How far the two losses may drift apart, as a share of the first, before the run counts as failed."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="NAME", help="a checkpoint to fine-tune")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to learn")
    parser.add_argument("--steps", type=positive, help="default: 12, or 3 with --model")
    parser.add_argument("--batch", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=128, help="tokens a sequence")
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32")
    return parser.parse_args()


def load(name: str | None, text: str) -> tuple[torch.nn.Module, torch.Tensor]:
    if name is None:
        return AutoModelForCausalLM.from_config(SMALL_LLAMA), torch.tensor(list(text.encode()))
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return AutoModelForCausalLM.from_pretrained(name), torch.tensor(tokens)


def train(model: torch.nn.Module, batches: torch.Tensor, rate: float, label: str) -> list[float]:
    """An ordinary training loop. It knows nothing of flag_gems."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    losses = []
    for batch in track(batches, description=label, console=Console(stderr=True)):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def measure(model: torch.nn.Module, batch: torch.Tensor) -> tuple[float, int]:
    """The median seconds of a step, after some that compile and allocate, and the peak of memory in bytes."""
    device = torch.get_device_module(batch.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    device.reset_peak_memory_stats()
    seconds = []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        device.synchronize()
        start = time.perf_counter()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_STEPS:]), device.max_memory_allocated()


def show_speed(model: torch.nn.Module, batch: torch.Tensor) -> None:
    table = Table("with", "ms a step", "peak MiB", box=None, caption=f"{batch.numel():,} tokens a step")
    for label, scope in (
        ("stock PyTorch", contextlib.nullcontext()),
        ("enable()", flag_gems.use_gems(policy="auto")),
        ('enable(policy="triton")', flag_gems.use_gems(policy="triton")),
    ):
        with scope:
            seconds, peak = measure(model, batch)
        table.add_row(label, f"{seconds * 1000:.1f}", f"{peak / 2**20:,.0f}")
    Console().print("", table, "The host bounds small steps. --batch, --length and --dtype make them larger.")


def show(stock: list[float], ours: list[float]) -> None:
    table = Table("step", "PyTorch loss", "flag_gems loss", box=None)
    for step in sorted({*range(0, len(stock), max(len(stock) // 8, 1)), len(stock) - 1}):
        table.add_row(str(step + 1), f"{stock[step]:.4f}", f"{ours[step]:.4f}")
    Console().print(table, "")


def main() -> str | None:
    options = parse_arguments()
    torch.manual_seed(0)
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
        model, tokens = load(options.model, text)
    except (OSError, ValueError) as error:
        return f"Cannot load the text or the model: {error}"
    if len(tokens) <= options.length:
        return f"The text has {len(tokens)} tokens; --length {options.length} needs more."
    model.to(flag_gems.device, getattr(torch, options.dtype))
    steps, rate = (options.steps or 3, 2e-5) if options.model else (options.steps or 12, 3e-3)
    starts = torch.randint(len(tokens) - options.length, (steps, options.batch, 1))
    batches = tokens[starts + torch.arange(options.length)].to(flag_gems.device)

    stock = train(copy.deepcopy(model), batches, rate, "PyTorch  ")
    flag_gems.enable(policy="triton")  # Plain enable() would leave so small a model's calls to PyTorch.
    ours = train(model, batches, rate, "flag_gems")

    show(stock, ours)
    flag_gems.report()
    flag_gems.disable()
    if flag_gems.device != "cpu":  # The interpreter's timings are not speed.
        show_speed(model, batches[0])
    if not all(abs(a - b) <= TOLERANCE[options.dtype] * stock[0] for a, b in zip(stock, ours, strict=True)):
        return "The losses differ by more than rounding explains."
    return None


if __name__ == "__main__":
    sys.exit(main())
