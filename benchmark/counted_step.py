"""A training step on the stand-in for CUDA: its launches and memory, or its host time. Prints JSON.

    python -m benchmark.counted_step JOB {PyTorch,Liger,flag_gems,host,replay}

The counts are never speeds.
"""

import functools
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import transformers
import triton

import flag_gems
from benchmark.jobs import JOBS, Job, optimizer_of
from tests.fusion import handwritten
from tests.launch import stand_in

_TURNS, _WARMING_STEPS, _STEPS = 60, 3, 3
_STEPS_TO_REPLAY, _REPLAY_TURNS = 20, 9
_DEVICE, _DTYPE = torch.device("cuda"), torch.bfloat16
_FULL = JOBS["full"]
_SMOLLM3 = {name: x for name, x in _FULL.sizes.items() if name != "rope_parameters"} | {"pad_token_id": 0}
COUNTED = JOBS | {
    "lora": replace(JOBS["lora"], batch=4),
    "lora_fp8": replace(JOBS["lora_fp8"], batch=4),
    "packed": replace(JOBS["packed"], batch=4, length=2048),
    "short": replace(_FULL, title="Llama-3.2-1B, where the host bounds the step", batch=1, length=512),
    "smollm3": replace(_FULL, title="SmolLM3 at Llama-3.2-1B's sizes", family="smollm3", sizes=_SMOLLM3),
    "gpt-fast": replace(_FULL, title="A Llama in gpt-fast's style, with no output layer", family="gpt-fast"),
}


def step_of(job: Job) -> Callable[[], None]:
    is_bare, inputs = job.family in handwritten.ROTATIONS, job.inputs(_DEVICE)
    if is_bare:
        with _DEVICE:
            model = handwritten.Decoder(job.family, 16, 2048, 8192, 32, 8, job.sizes["vocab_size"]).to(_DTYPE)
    else:
        model = job.model(_DEVICE, _DTYPE)
    if job.new_tokens:
        return functools.partial(_generate, model, inputs["input_ids"], job.new_tokens)
    optimizer = optimizer_of(model)
    # The stand-in computes nothing. Steps read how many labels there are, and Liger how many tiles the
    # experts' tokens fill.
    stand_in.answer_counts(8, job.batch * (job.length - 1))
    stand_in.answer_counts(4, job.batch * job.length * job.sizes.get("num_experts_per_tok", 0) // 64)

    def step() -> None:
        if job.documents > 1:
            stand_in.answer_next_read(bytes(1))  # Whether each row is one document.
        (model(inputs["input_ids"]).sum() if is_bare else job.loss(model, inputs, _DTYPE)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def stand_in_for_scaled_mm() -> None:
    """cuBLASLt's FP8 does not start on the stand-in. ATen checks each call, and a fill counts for it."""
    real = torch._scaled_mm

    def scaled_mm(a: torch.Tensor, b: torch.Tensor, *args: Any) -> torch.Tensor:
        try:
            return real(a, b, *args)
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_INITIALIZED" not in str(error):
                raise
        return torch.ones(a.shape[0], b.shape[1], dtype=_DTYPE, device=_DEVICE)

    mock.patch.object(torch, "_scaled_mm", scaled_mm).start()


def _generate(model: Any, prompt: torch.Tensor, count: int) -> None:
    """The stand-in answers that all rows are finished, so the loop is told otherwise."""
    steps = iter(range(count, -1, -1))
    with mock.patch.object(
        transformers.GenerationMixin, "_has_unfinished_sequences", lambda *_, **__: next(steps)
    ):
        model.generate(prompt, do_sample=False, use_cache=True, min_new_tokens=count, max_new_tokens=count)


def _counts(job: Job, side: str) -> dict[str, float]:
    """Of the second step."""

    def totals() -> tuple[int, int]:
        return sum(stand_in.launch_counts()), torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    if side == "Liger":
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel

        _apply_liger_kernel(job.family)
        # There is no clock to tune by.
        mock.patch.object(
            triton.runtime.Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1]
        ).start()
        mock.patch.object(triton.runtime.Autotuner, "_bench", lambda *args, **kwargs: [1.0] * 3).start()
    elif side == "flag_gems":
        flag_gems.enable(precision=job.precision)
    step = step_of(job)
    step()
    torch.cuda.reset_peak_memory_stats()
    launches, allocated = totals()
    step()
    launches_after, allocated_after = totals()
    return {
        "launches": launches_after - launches,
        "GiB allocated": (allocated_after - allocated) / 2**30,
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
    }


def _host_ratio(job: Job) -> dict[str, float]:
    """A shared machine's speed drifts, so each turn is compared with PyTorch's turn beside it."""
    step = step_of(job)

    def seconds(switch: Callable[[], None]) -> float:
        samples = []
        switch()
        for _ in range(_WARMING_STEPS + _STEPS):
            start = time.process_time()
            step()
            samples.append(time.process_time() - start)
        return min(samples[_WARMING_STEPS:])

    turns = [(seconds(flag_gems.disable), seconds(flag_gems.enable)) for _ in range(_TURNS)]
    return {"host time over PyTorch's": statistics.median(ours / stock for stock, ours in turns)}


def _with_replay(job: Job) -> dict[str, float]:
    """Stock has a process of its own to take turns with, since a change of settings would drop the graphs."""
    with multiprocessing.get_context("spawn").Pool(1) as stock:
        stand_in.be_idle()
        flag_gems.enable(replay=True)
        for _ in range(_STEPS_TO_REPLAY):
            _host_seconds(job)
        ratios = [_host_seconds(job) / stock.apply(_host_seconds, (job,)) for _ in range(_REPLAY_TURNS)]
    before = sum(stand_in.launch_counts())
    _kept_step(job)()
    launches = sum(stand_in.launch_counts()) - before
    flag_gems.report(sys.stderr)
    return {"host time over PyTorch's": statistics.median(ratios), "launches": launches}


_steps: dict[str, Callable[[], None]] = {}


def _kept_step(job: Job) -> Callable[[], None]:
    torch.backends.cuda.enable_cudnn_sdp(False)
    return _steps.get(job.title) or _steps.setdefault(job.title, step_of(job))


def _host_seconds(job: Job) -> float:
    step, start = _kept_step(job), time.process_time()
    step()
    return time.process_time() - start


if __name__ == "__main__":
    _, name, side = sys.argv
    # In recent torch each matmul allocates a workspace, which would count as 32 MiB written.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":0:0"
    torch.backends.cuda.enable_cudnn_sdp(False)  # It does not start on the stand-in.
    stand_in_for_scaled_mm()
    measure = {"host": _host_ratio, "replay": _with_replay}.get(side, functools.partial(_counts, side=side))
    print(json.dumps(measure(COUNTED[name])))
