"""Two gloo ranks on loopback train in FP8 as one process does."""

import copy

import pytest
import torch
import torch.distributed as dist

from examples.train_distributed import spread
from flag_gems.ops.fp8 import weights
from tests.fusion.test_fp8 import SITE, by_references, in_fp8, small
from tests.fusion.test_quantized_layers import fused
from tests.harness import interpreter_only
from tests.models import tokens


def gradients(model, *shares):
    """Those of the second step, after one that also changes a frozen weight."""
    for step in range(2):
        model.zero_grad()
        for ids in shares:
            (model(ids, labels=ids, use_cache=False).loss / len(shares)).backward()
        with torch.no_grad():
            for x in model.parameters() if not step else ():
                x.mul_(1.5)
    grads = [x.grad for x in model.parameters() if x.requires_grad]
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in grads]


def on_each_rank(rank, store):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    start, shares = small(), tokens(4).chunk(2)
    start.model.layers[0].mlp.up_proj.requires_grad_(False)
    with by_references(), in_fp8():
        wanted = gradients(copy.deepcopy(start), *shares)
        for engine in ("ddp", "fsdp"):
            weights.release()
            model = spread(copy.deepcopy(start), engine)
            got = gradients(model, shares[rank])
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)
            # A copy of each gathered weight would undo the sharding.
            assert len(weights._copies) == (engine == "ddp")
    assert fused()[SITE] == 3 * 7
    dist.destroy_process_group()


@interpreter_only
@pytest.mark.slow
def test_ddp_and_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_each_rank, (tmp_path / "store",), nprocs=2)
