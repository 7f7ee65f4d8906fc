"""LoRA's kernels for Hopper, replayed."""

import torch

from flag_gems.ops.linear import ops
from tests.fusion.test_adapters_on_hopper import OPS, launched, long_step, lora
from tests.harness import running_as
from tests.replay.scripts import outcomes, replaying


def test_a_replayed_layer_casts_its_adapters_afresh_and_repeats_the_eager_bits(monkeypatch):
    monkeypatch.setattr(
        ops, "is_traced", lambda x: False
    )  # The tape is a dispatch mode; a CUDA graph is not.
    model = lora(target_modules=["down_proj"], settings={"use_cache": False})

    def update():
        with torch.no_grad():
            for x in model.parameters():
                x.data.mul_(-1 if x.requires_grad and x.shape[0] == 8 else 1)  # No version is bumped.

    with running_as("sm_90", ops=OPS) as witness, replaying(("gemm", "bmm"), policy="triton"):
        steps = []
        for _ in range(6):
            steps.append([x.clone() for x in long_step(model)])
            update()
    assert outcomes()["replayed"] >= 2 and all(launched(witness))
    torch.testing.assert_close(steps[4:], steps[:2], rtol=0, atol=0)
    assert not torch.equal(steps[4][0], steps[5][0])
