"""CPU seconds to enable flag_gems, and wall seconds for the first two steps, on the stand-in for CUDA."""

import json
import sys
import time

import torch
import triton  # noqa: F401


def measure() -> dict[str, float]:
    torch.cuda.init()
    start = time.process_time()
    import flag_gems

    flag_gems.enable(policy="triton")  # The most ops to register, and the most kernels to compile.
    seconds = {"import and enable": time.process_time() - start}

    from transformers import AutoModelForCausalLM, LlamaConfig

    from flag_gems.toolkit.roofline.steps import BATCH, LENGTH, LLAMA_3_2_1B

    with torch.device("cuda"):
        config = LlamaConfig(**LLAMA_3_2_1B, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.empty(BATCH, LENGTH, dtype=torch.long)
        mask = torch.empty(1, 1, LENGTH, LENGTH, dtype=torch.bool)
    optimizer = torch.optim.AdamW(model.parameters())
    for name in ("first step", "second step"):
        start = time.perf_counter()
        model(input_ids=tokens, attention_mask=mask, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds[name] = time.perf_counter() - start
    return seconds


if __name__ == "__main__":
    json.dump(measure(), sys.stdout)
