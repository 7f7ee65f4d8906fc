import gc
from dataclasses import replace

import pytest
import torch


@pytest.mark.parametrize("name", ["full", "lora", "packed", "experts", "checkpointed"])
def test_training_step(name, bench, bench_dtype, keep):
    pytest.importorskip("transformers")
    from benchmark.timed_step import TIMED, time_training

    if (job := TIMED[name]).lora:
        pytest.importorskip("peft")
    if bench.interpreted:
        keep(*time_training(bench, job.tiny(), bench_dtype))
        return
    for batch in (job.batch, job.batch // 2, 1):  # Stock PyTorch needs 80 GB or more for the first.
        try:
            keep(*time_training(bench, replace(job, batch=batch), bench_dtype))
            return
        except torch.OutOfMemoryError:
            pass
        gc.collect()
        bench.module.empty_cache()
    pytest.skip("the device has too little memory for one sequence")
