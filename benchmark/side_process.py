"""A process that runs one side's jobs when asked, and keeps its model between those that share one."""

import gc
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.exc import TorchDynamoException

import flag_gems
from benchmark.bench import why_absent
from benchmark.jobs import Job
from benchmark.sides import SIDES
from benchmark.timed_step import Steps, Timing
from flag_gems.toolkit.measure.clocks import local_device

_BYTES_TO_WARM = 10 * 2**30
"""What a model of one or two layers takes of the device, on average."""


class SideProcess:
    def __init__(self, name: str) -> None:
        self._name, self.side = name, SIDES[name]
        self._start()

    def _start(self) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._process.submit(_start, self._name)

    def wait_until_started(self) -> None:
        self._started.result()

    def time(
        self, job: Job, dtype: torch.dtype, warming: int, timed: int, profile: Path | None = None
    ) -> Timing:
        """Raises what the side raised."""
        self.wait_until_started()
        try:
            return self._process.submit(_time, self._name, job, dtype, warming, timed, profile).result()
        except ImportError:
            raise
        except Exception:
            self.close()  # After a CUDA error every later call fails too.
            self._start()
            raise

    def free_device(self) -> None:
        self._process.submit(_free_device, self._name).result()

    def close(self) -> None:
        self._process.shutdown(cancel_futures=True)


def warm_caches(sides: Sequence[str], groups: Sequence[Sequence[Job]], dtype: torch.dtype) -> None:
    """Fills the compilers' disk caches, with a process for each side and each group of jobs on one model."""

    def warm(name: str, jobs: Sequence[Job]) -> None:
        process = SideProcess(name)
        try:
            for job in filter(process.side.serves, jobs):
                # Under LoRA the first layer's input needs no gradient, so that layer compiles apart.
                process.time(job.with_layers(1 + job.lora), dtype, *step_counts(job))
        except Exception as error:  # The timed run will compile for itself, or meet the same error.
            print(f"{process.side.title} was not warmed for {jobs[0].title}: {why_absent(error)}", flush=True)
        finally:
            process.close()

    device = local_device()
    memory = torch.get_device_module(device).get_device_properties(device).total_memory
    slowest_first = sorted(groups, key=lambda jobs: (not jobs[0].has_experts, -len(jobs)))
    with ThreadPoolExecutor(max(1, min((os.cpu_count() or 1) // 2, round(memory / _BYTES_TO_WARM)))) as pool:
        tasks = [pool.submit(warm, x, jobs) for jobs in slowest_first for x in sides if x != "stock"]
        try:
            for task in tasks:
                task.result()
        finally:
            pool.shutdown(cancel_futures=True)


def step_counts(job: Job) -> tuple[int, int]:
    """How many steps warm up, and how many are timed."""
    return (2, 3) if job.new_tokens else (3, 8) if job.padded else (4, 5)


# In the side's own process.

_built: tuple[Job, torch.dtype, Any] | None = None


def _start(name: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.LlamaForCausalLM  # noqa: B018  Imported now, while no side is being timed.
    SIDES[name].start()


def _time(name: str, job: Job, dtype: torch.dtype, warming: int, timed: int, profile: Path | None) -> Timing:
    global _built
    if _built is None or not _built[0].shares_model_with(job) or _built[1] != dtype:
        _free_device(name)
        SIDES[name].before_model(job)
        _built = job, dtype, job.model(local_device(), dtype)
    gc.collect()  # The last job's optimizer.
    flag_gems.reset_stats()
    try:
        return Steps(job, SIDES[name], _built[2], dtype).time(warming, timed, profile)
    except TorchDynamoException as error:  # These do not survive pickling.
        raise RuntimeError(why_absent(error)) from error


def _free_device(name: str) -> None:
    global _built
    if _built is None:
        return
    _built = None
    if SIDES[name].is_peer:
        torch.compiler.reset()  # Its CUDA graphs hold memory.
    gc.collect()
    if (device := local_device()).type != "cpu":
        torch.get_device_module(device).empty_cache()
