"""Where host time goes besides a cache hit, on the stand-in for CUDA. test_host_profile.py runs this."""

import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM  # noqa: F401

import flag_gems
from flag_gems.dispatch.cpp import extension
from flag_gems.toolkit.roofline.steps import LLAMA_3_2_1B

SIDES = [("Python", "auto"), ("Python", "triton"), ("C++", "auto"), ("C++", "triton")]
_ROUNDS, _SHAPES, _TOKENS = 5, 100, 20
_ANSWER, _PROCESS_PAIRS = 300, 8


def _seconds(call: Callable[[int], object], rounds: Iterable[int]) -> Iterator[float]:
    def timed(number: int) -> float:
        start = time.thread_time()
        call(number)
        return time.thread_time() - start

    return map(timed, rounds)


def _median_seconds(call: Callable[[int], object], rounds: Iterable[int]) -> float:
    return statistics.median(_seconds(call, rounds))


def _new_shapes(first: int) -> dict[str, float]:
    """Its kernels are compiled already, so this is the cost of planning."""
    x, weight = (torch.empty(rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (4096, 256))
    rows = range(first, first + _SHAPES)
    return {
        "a new shape of add": _median_seconds(lambda count: x[:count] + x[:count], rows),
        "a new shape of mm": _median_seconds(lambda count: x[:count] @ weight, rows),
    }


@torch.no_grad()
def _decoding(model: torch.nn.Module, prompt_length: int, answer_length: int = _TOKENS) -> Iterator[float]:
    tokens = torch.empty(1, prompt_length, dtype=torch.long, device="cuda")
    # With a mask of its own, transformers reads no data, of which the stand-in has none.
    mask = torch.empty(1, 1, prompt_length, prompt_length + answer_length, dtype=torch.bool, device="cuda")
    prompt = model(input_ids=tokens, attention_mask=mask[..., :prompt_length], logits_to_keep=1)
    cache = {name: value for name, value in prompt.items() if name != "logits"}

    def step(length: int) -> None:
        model(input_ids=tokens[:, :1], attention_mask=mask[:, :, :1, :length].contiguous(), **cache)

    yield from _seconds(step, range(prompt_length + 1, prompt_length + answer_length))


def _enter_and_leave(policy: str) -> None:
    with flag_gems.use_gems(policy=policy):
        pass


def _turn(model: torch.nn.Module, number: int, side: tuple[str, str] | None) -> dict[str, float]:
    """Each turn has sizes of its own, so that none finds another's plans."""

    def work() -> dict[str, float]:
        return _new_shapes(1000 + _SHAPES * number) | {
            "a decoding step": statistics.median(_decoding(model, 500 + _TOKENS * number))
        }

    if side is None:
        flag_gems.disable()
        return work()
    layer, policy = side
    os.environ[extension.VARIABLE] = str(int(layer == "C++"))
    with flag_gems.use_gems(policy=policy):
        found = work()
    return found | {
        "entering and leaving use_gems": _median_seconds(lambda _: _enter_and_leave(policy), range(9))
    }


def _decoder(connection: Connection, enables: bool) -> None:
    """Times a token at each request."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = _model()
    if enables:
        flag_gems.enable()
    for seconds in _decoding(model, 500, _ANSWER + 2):
        connection.send(seconds)
        connection.recv()


def _paired_ratio() -> float:
    """A shared machine's speed drifts by more than the figure, so two processes take turns token by token."""
    context, ends = multiprocessing.get_context("fork"), []
    for enables in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=_decoder, args=(theirs, enables), daemon=True).start()
        ours.recv()
        ends.append(ours)

    def token(end: Connection) -> float:
        end.send(None)
        return end.recv()

    pairs = [list(map(token, ends)) for _ in range(_ANSWER)]
    for child in context.active_children():
        child.kill()
    return statistics.median(ours / stock for stock, ours in pairs)


def decoding_ratio() -> float:
    """Where a process's memory happens to lie moves the ratio by 1%, so it is a mean over processes."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return statistics.mean(_paired_ratio() for _ in range(_PROCESS_PAIRS))


def _model() -> torch.nn.Module:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_2_1B), dtype=torch.bfloat16).eval()


def measure() -> dict[str, dict[str, float]]:
    """The sides take turns, and each figure is the least of its medians: other work only adds time."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # The stand-in has no cuDNN.
    model = _model()
    seconds: dict[str, dict[str, float]] = {}
    for number, side in enumerate([None, *(SIDES[:2] if extension.problem() else SIDES)] * _ROUNDS):
        least = seconds.setdefault(", ".join(side or ["PyTorch"]), {})
        for name, value in _turn(model, number, side).items():
            least[name] = min(value, least.get(name, value))
    return seconds


if __name__ == "__main__":
    json.dump(decoding_ratio() if sys.argv[1:] == ["decoding"] else measure(), sys.stdout)
