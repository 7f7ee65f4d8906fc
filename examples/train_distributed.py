"""Trains a small Llama on several devices under flag_gems.enable(), with PyTorch's own engines.

    torchrun --nproc-per-node 2 examples/train_distributed.py --engine fsdp

Run by plain `python`, it trains on the same global batches in one process, and should print the same losses.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import flag_gems

CONFIG = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)


def spread(model: LlamaForCausalLM, engine: str) -> torch.nn.Module:
    if engine == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(flag_gems.device, (dist.get_world_size(),))
    for layer in model.model.layers:
        if engine == "fsdp":
            fully_shard(layer, mesh=mesh)
        else:
            plan = {
                "gate_proj": ColwiseParallel(),
                "up_proj": ColwiseParallel(),
                "down_proj": RowwiseParallel(),
            }
            parallelize_module(layer.mlp, mesh, plan)
    return fully_shard(model, mesh=mesh) if engine == "fsdp" else model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engine", choices=("ddp", "fsdp", "tensor-parallel"), default="ddp")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--record", metavar="FILE", help="list the ops that ran on Triton, in a file for each rank"
    )
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        if flag_gems.device != "cpu":
            torch.get_device_module(flag_gems.device).set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(flag_gems.device))

    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).to(flag_gems.device)
    tokens = torch.randint(CONFIG.vocab_size, (8, 16)).to(flag_gems.device)
    # Plain enable() would leave so small a model's calls to PyTorch.
    flag_gems.enable(policy="triton", record=bool(options.record), once=True, path=options.record)
    if ranks > 1:
        model = spread(model, options.engine)
    own = tokens if options.engine == "tensor-parallel" else tokens.chunk(ranks)[rank]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=options.engine != "tensor-parallel")
    for step in range(options.steps):
        loss = model(input_ids=own, labels=own).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        if ranks > 1:
            dist.all_reduce(total)
        if not rank:
            print(f"step {step + 1}: loss {total.item() / ranks:.5f}", flush=True)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
