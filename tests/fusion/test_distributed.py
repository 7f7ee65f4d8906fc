"""Two gloo ranks on loopback, sharing a cold cache, against one process of stock PyTorch."""

import os
import re
import subprocess
import sys

import pytest
import torch
from transformers import LlamaForCausalLM

from examples import train_distributed
from tests.harness import interpreter_only

STEPS = 3


def stock_losses():
    torch.manual_seed(0)
    model = LlamaForCausalLM(train_distributed.CONFIG)
    tokens = torch.randint(train_distributed.CONFIG.vocab_size, (8, 16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(STEPS):
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@interpreter_only
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "tensor-parallel"])
def test_two_ranks_train_as_one_process_does(engine, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = [
        train_distributed.__file__,
        f"--engine={engine}",
        f"--steps={STEPS}",
        f"--record={tmp_path / 'ops.log'}",
    ]
    cold = {"FLAGGEMS_CACHE_DIR": str(tmp_path / "cache"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    environment = os.environ | cold | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(torchrun + script, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses == pytest.approx(list(stock_losses()), abs=2e-4)
    for name in ("ops.log", "ops.rank1.log"):
        logged = re.findall(r"GEMS (\w+)", (tmp_path / name).read_text())
        assert len(logged) == len(set(logged))
        assert {"MM", "ATTENTION_BACKWARD", "RMS_NORM", "CROSS_ENTROPY_IN_PLACE"} <= set(logged)
        assert {"GATED", "ROPE"} <= set(logged)
