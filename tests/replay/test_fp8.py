"""Layers in FP8 replay to the values of their eager calls."""

import copy

import pytest

import flag_gems
from flag_gems.ops.fp8 import weights
from tests.fusion.test_fp8 import SITE, Mlp, by_references, count, rows
from tests.fusion.test_quantized_layers import fused
from tests.ops.test_quantized import needs_fp8
from tests.replay.scripts import outcomes, update

pytestmark = needs_fp8


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_a_graph_follows_its_weights(frozen):
    """Seven rows are replayed as sixteen. A frozen weight changes in place, and later through `.data`."""

    def script(model, replay):
        options = {"include": ("gemm", "gated"), "precision": "fp8", "replay": replay, "strict": True}
        with by_references() as made, flag_gems.use_gems(**options):
            for step in range(8):
                made.clear()
                x = (rows(14).view(2, 7, 32) + step).requires_grad_()
                (y := model(x)).square().mean().backward()
                yield from (y, x.grad, *(grad for grad in update(model) if grad is not None))
                if frozen and step in (4, 5):
                    (model.up.weight if step == 4 else model.down.weight.data)[3, 5] = 9
            assert len(weights._copies) == 3 * frozen
            assert count(made, "quantize") <= (2 if frozen else 5)  # x, the gradient, and trained weights.

    model = Mlp().requires_grad_(not frozen)
    wanted = list(script(copy.deepcopy(model), False))
    flag_gems.reset_stats()
    for x, y in zip(script(model, True), wanted, strict=True):
        assert (x - y).norm() <= 1e-2 * y.norm()
    assert outcomes("Mlp")["replayed"] >= 5 and fused()[SITE] == 3
