"""Times one side's steps of one job, in this process."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import flag_gems
from benchmark.jobs import Inputs, Job, optimizer_of
from benchmark.sides import Side
from flag_gems.toolkit.measure.check import WrongResult

_SAMPLES = 4096
"""Of each gradient."""
_MOST_BELOW_BEST = 0.5
"""In standard deviations of the logits. Rounding moves one by hundredths; a random token is 4 below."""


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_bytes: int | None
    tokens: int
    """In an average step."""
    results: dict[str, np.ndarray]
    """Samples of one more step's gradients, or of the logits, by name. Every side samples the same places."""


class Steps:
    """A step is forward, backward and AdamW, or one call of `generate`."""

    def __init__(self, job: Job, side: Side, model: Any, dtype: torch.dtype) -> None:
        self._job, self._side, self._model, self._dtype = job, side, model, dtype
        self._device = next(model.parameters()).device
        self._module = torch.get_device_module(self._device)
        job.set_mode(model)
        self._batches = job.batches(self._device)
        model.config._attn_implementation = "sdpa"
        if side.packed_attention and job.documents > 1:
            from benchmark import packed_attention

            model.config._attn_implementation = packed_attention.NAME
            self._batches = map(packed_attention.with_bounds, self._batches)
        side.before_job(job, model)
        # A rate of 0 costs the same work, and leaves every side with the same weights for the next job.
        self._optimizer = optimizer_of(model, lr=0.0, fused=None if side.is_ours else True)

    def time(self, warming: int, timed: int, profile: Path | None = None) -> Timing:
        first, batches = (list(itertools.islice(self._batches, count)) for count in (warming, timed))
        more = self._side.starts_gradually * (16 if self._job.new_tokens else 3)
        for inputs in itertools.islice(itertools.cycle(first), warming + more):
            self._step(inputs)
        if self._job.padded and (self._side.is_peer or self._side.starts_gradually):
            # These compile or record again for some widths. A long run would hardly notice that.
            for inputs in batches:
                self._step(inputs)
        counts_memory = hasattr(self._module, "max_memory_allocated")
        if counts_memory:
            self._module.reset_peak_memory_stats()
        seconds = [self._step(inputs) for inputs in batches]
        peak = self._module.max_memory_allocated() + self._held_for_graphs() if counts_memory else None
        if profile:
            with _profiled(profile, self._side):
                self._step(batches[-1])
        tokens = round(statistics.mean(map(self._job.tokens_in, batches)))
        results = self._logits(batches[0]) if self._job.new_tokens else self._gradients(batches[0])
        return Timing(seconds, peak, tokens, results)

    def _held_for_graphs(self) -> int:
        """CUDA graphs use memory that the allocator counts as free."""
        segments = self._module.memory_snapshot() if self._device.type == "cuda" else ()
        return sum(x["total_size"] - x["allocated_size"] for x in segments if any(x["segment_pool_id"]))

    def _step(self, inputs: Inputs) -> float:
        self._module.synchronize()
        start = time.perf_counter()
        if self._job.new_tokens:
            self._generate(inputs)
        else:
            self._backward(inputs)
            self._optimizer.step()
            self._optimizer.zero_grad()
        self._module.synchronize()
        return time.perf_counter() - start

    def _backward(self, inputs: Inputs) -> None:
        self._side.before_step()
        self._job.loss(self._model, inputs, self._dtype).backward()

    def _generate(self, inputs: Inputs) -> Tensor:
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), self._job.new_tokens)
        return self._model.generate(
            inputs["input_ids"], do_sample=False, use_cache=True, **lengths, **self._side.generate_options
        )

    def _gradients(self, inputs: Inputs) -> dict[str, np.ndarray]:
        self._backward(inputs)
        trained = ((name, x) for name, x in self._model.named_parameters() if x.requires_grad)
        results = {f"the gradient of {name}": _sampled(x.grad) for name, x in trained}
        self._optimizer.zero_grad()
        return results

    def _logits(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Sides part ways at a near tie, so a plain pass over each one's own text judges its tokens."""
        text, prompt = self._generate(inputs), self._job.length
        with torch.no_grad():
            logits = self._model(text[:, :-1]).logits[:, prompt - 1 :].float()
        below_best = logits.amax(-1) - logits.gather(-1, text[:, prompt:, None])[..., 0]
        if not (below_best <= _MOST_BELOW_BEST * logits.std(-1)).all():
            raise WrongResult("it generated a token that its own logits do not favour")
        return {"the first token's logits": _sampled(logits[:, 0])}


def _sampled(x: Tensor) -> np.ndarray:
    # An odd stride, which meets every place in a head or a tile.
    return x.flatten()[:: x.numel() // _SAMPLES | 1].float().cpu().numpy()


@contextlib.contextmanager
def _profiled(path: Path, side: Side) -> Iterator[None]:
    on_device = torch.profiler.supported_activities() - {torch.profiler.ProfilerActivity.CPU}
    with torch.profiler.profile(activities=on_device or None) as profile:
        yield
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        kernels = profile.key_averages()
        print(kernels.table("self_device_time_total", row_limit=40, max_name_column_width=120), file=file)
        if side.is_ours:
            flag_gems.report(file)
