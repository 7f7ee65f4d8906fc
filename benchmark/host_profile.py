"""Where host time goes besides a cache hit, on the stand-in for CUDA. test_host_profile.py runs this."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import flag_gems
from flag_gems.dispatch.cpp import extension
from flag_gems.toolkit.roofline.steps import LLAMA_3_2_1B

SIDES = [("Python", "auto"), ("Python", "triton"), ("C++", "auto"), ("C++", "triton")]
_ROUNDS, _SHAPES, _TOKENS = 5, 100, 20


def _median_seconds(call: Callable[[int], object], rounds: Iterable[int]) -> float:
    def timed(number: int) -> float:
        start = time.thread_time()
        call(number)
        return time.thread_time() - start

    return statistics.median(map(timed, rounds))


def _new_shapes(first: int) -> dict[str, float]:
    """Its kernels are compiled already, so this is the cost of planning."""
    x, weight = (torch.empty(rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (4096, 256))
    rows = range(first, first + _SHAPES)
    return {
        "a new shape of add": _median_seconds(lambda count: x[:count] + x[:count], rows),
        "a new shape of mm": _median_seconds(lambda count: x[:count] @ weight, rows),
    }


@torch.no_grad()
def _decoding(model: torch.nn.Module, prompt_length: int) -> float:
    tokens = torch.empty(1, prompt_length, dtype=torch.long, device="cuda")
    # With a mask of its own, transformers reads no data, of which the stand-in has none.
    mask = torch.empty(1, 1, prompt_length, prompt_length + _TOKENS, dtype=torch.bool, device="cuda")
    prompt = model(input_ids=tokens, attention_mask=mask[..., :prompt_length], logits_to_keep=1)
    cache = {name: value for name, value in prompt.items() if name != "logits"}

    def step(length: int) -> None:
        model(input_ids=tokens[:, :1], attention_mask=mask[:, :, :1, :length].contiguous(), **cache)

    return _median_seconds(step, range(prompt_length + 1, prompt_length + _TOKENS))


def _enter_and_leave(policy: str) -> None:
    with flag_gems.use_gems(policy=policy):
        pass


def _turn(model: torch.nn.Module, number: int, side: tuple[str, str] | None) -> dict[str, float]:
    """Each turn has sizes of its own, so that none finds another's plans."""

    def work() -> dict[str, float]:
        return _new_shapes(1000 + _SHAPES * number) | {
            "a decoding step": _decoding(model, 500 + _TOKENS * number)
        }

    if side is None:
        return work()
    layer, policy = side
    os.environ[extension.VARIABLE] = str(int(layer == "C++"))
    with flag_gems.use_gems(policy=policy):
        found = work()
    return found | {
        "entering and leaving use_gems": _median_seconds(lambda _: _enter_and_leave(policy), range(3))
    }


def measure() -> dict[str, dict[str, float]]:
    """The sides take turns, and each figure is the least of its medians: other work only adds time."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # The stand-in has no cuDNN.
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_2_1B), dtype=torch.bfloat16).eval()
    seconds: dict[str, dict[str, float]] = {}
    for number, side in enumerate([None, *(SIDES[:2] if extension.problem() else SIDES)] * _ROUNDS):
        least = seconds.setdefault(", ".join(side or ["PyTorch"]), {})
        for name, value in _turn(model, number, side).items():
            least[name] = min(value, least.get(name, value))
    return seconds


if __name__ == "__main__":
    json.dump(measure(), sys.stdout)
