import gc

import pytest
import torch

from flag_gems.backends.backend import installed_version


@pytest.mark.skipif(not installed_version("transformers"), reason="transformers is not installed")
def test_llama_training_step(bench, bench_dtype, keep):
    from benchmark.llama_step import BATCH, LENGTH, LLAMA_3_2_1B, TINY, time_training

    if bench.interpreted:
        keep(*time_training(bench, TINY, bench_dtype, batch=1, length=16))
        return
    for batch in (BATCH, BATCH // 2, 1):  # Stock PyTorch needs an 80 GB device for the first.
        try:
            keep(*time_training(bench, LLAMA_3_2_1B, bench_dtype, batch, LENGTH))
            return
        except torch.OutOfMemoryError:
            pass
        gc.collect()
        bench.module.empty_cache()
    pytest.skip("the device has too little memory for one sequence")
