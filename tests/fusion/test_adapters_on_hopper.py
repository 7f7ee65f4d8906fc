"""On Hopper, an adapter is one more step of its layer's matmul, and a layer's last sum is its epilogue."""

import collections
import copy

import pytest
import torch
from torch import nn

from flag_gems.runtime import policy
from tests.fusion.test_projections import BF16, OPS, adapted, fused
from tests.fusion.test_quantized_layers import errors, qlora
from tests.harness import DEVICE, Tensors, running_as
from tests.models import assert_as_accurate_as_stock, tokens

OPS = (*OPS, "bmm")
"""Once any of ATen's ops is enabled, `policy="triton"` holds for adapters too."""
KERNELS = ("gemm_with_adapter", "through_up", "each_cast_adapter")


def launched(witness):
    counts = collections.Counter(witness.kernels)
    return tuple(counts[name] for name in KERNELS)


def lora(dtype=torch.bfloat16, **options):
    return adapted(dtype, r=8, settings={"layers": 1} | options.pop("settings", {}), **options)


def long_step(model, context=BF16):
    torch.manual_seed(1)
    model.zero_grad()
    with context():
        loss = model(tokens(2, 36), labels=tokens(2, 36)).loss
    loss.backward()
    return [
        loss.detach(),
        *(x.grad for x in model.parameters() if x.requires_grad),
        torch.rand(3, device=DEVICE),
    ]


@pytest.mark.parametrize(
    ("form", "options", "counts"),
    [
        # Forward has seven layers. Backward has a step for o, for gate with up, and for down.
        ("sm_90", {"settings": {"attention_bias": True}}, (7 + 3, 7, 4)),
        ("sm_90", {"narrow": True, "alpha_pattern": {"k_proj": 1}}, (4 + 3, 7, 2)),
        ("sm_80", {}, (0, 0, 0)),
    ],
    ids=["autocast", "scales that differ", "another chip"],
)
def test_lora_is_as_accurate_as_stock(form, options, counts):
    model, scope, witnesses = lora(**options), running_as(form, ops=OPS), []

    class Noted:
        def __enter__(self):
            witnesses.append(scope.__enter__())

        __exit__ = staticmethod(scope.__exit__)

    assert_as_accurate_as_stock(model, tokens(2, 36), BF16, ours=Noted())
    assert launched(witnesses[0]) == counts and fused("LoRA adapter") == {None: 7}


def assert_step_is_as_accurate(model, wide):
    truth = long_step(wide, torch.enable_grad)
    stock = errors(long_step(model), truth)
    with running_as("sm_90", ops=OPS) as witness:
        long_step(model)  # The first call only watches layers that cannot be traced.
        witness.launches.clear()
        ours = errors(long_step(model), truth)
    assert stock.max() < 0.3 and (ours <= 3 * stock + torch.finfo(torch.bfloat16).eps).all(), ours / stock
    return launched(witness)


def test_dropout_and_checkpointing():
    model = lora(lora_dropout=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # A mask lies between an adapter and the input's gradient, so only the two forward passes take the step.
    assert assert_step_is_as_accurate(model, copy.deepcopy(model).float()) == (14, 7, 8)


def test_qlora_takes_the_step_in_both_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "MOST_ROWS_FOR_4BIT_KERNELS", 64)
    model, wide = (qlora(4, x, tmp_path, r=8) for x in (torch.bfloat16, torch.float32))
    wide.load_state_dict({name: x for name, x in model.state_dict().items() if "lora" in name}, strict=False)
    assert assert_step_is_as_accurate(model, wide)[:2] == (2 * (7 + 4), 14)


class Block(nn.Module):
    """A gate, a layer with an adapter, and a sum, which `how` chooses."""

    def __init__(self, how):
        super().__init__()
        self.how, self.norm = how, nn.RMSNorm(16)
        self.main, self.down, self.up = (nn.Linear(*x, bias=False) for x in ((16, 16), (16, 8), (8, 16)))

    def forward(self, x, other):
        total = x + other
        h = self.norm(total) if self.how == "the norm's own sum" else nn.functional.silu(x) * other
        y = self.main(h) + 2 * self.up(self.down(h))
        residual = {"broadcast": x[0], "the gate itself": h, "frozen": x.detach()}.get(self.how, total)
        return (residual + y, y) if self.how == "also returned" else (residual + y,)


@pytest.mark.parametrize(
    ("how", "is_taken"),
    [
        ("plain", True),
        ("frozen", True),
        ("the gate itself", False),
        ("the norm's own sum", False),
        ("broadcast", False),
        ("also returned", False),
    ],
)
def test_a_layers_last_sum_joins_its_matmul_only_where_nothing_else_changes(how, is_taken):
    def derivatives(layer, dtype):
        r = Tensors(torch.bfloat16)
        inputs = [r(2, 36, 16).to(dtype).requires_grad_() for _ in "xy"]
        results, learned = layer(*inputs), [*inputs, *layer.main.parameters(), *layer.up.parameters()]
        loss = sum(y.float().square().sum() for y in results)
        first = torch.autograd.grad(loss, learned, retain_graph=True)
        return [
            x.detach().float()
            for x in (*results, *first, *torch.autograd.grad(loss, learned, create_graph=True))
        ]

    torch.manual_seed(0)
    layer = Block(how).to(DEVICE, torch.bfloat16)
    truth = derivatives(copy.deepcopy(layer).float(), torch.float32)
    with running_as("sm_90", ops=OPS, strict=False) as witness:
        assert errors(derivatives(layer, torch.bfloat16), truth).max() < 2 * torch.finfo(torch.bfloat16).eps
    forward = next(x for x in witness.launches if x.kernel.fn.__name__ == "gemm_with_adapter")
    assert (forward.arguments["extra"] is not None) == is_taken and fused("LoRA adapter") == {None: 1}


def test_a_float16_adapters_scale_cannot_overflow_its_hidden_values():
    layer = Block("plain").to(DEVICE, torch.float16)
    for part, value in ((layer.main, 0.0), (layer.down, 3.0), (layer.up, 2.0**-10)):
        nn.init.constant_(part.weight, value)
    x = torch.full((2, 36, 16), 32.0, dtype=torch.float16, device=DEVICE)
    wanted = layer(x, x)
    with running_as("sm_90", ops=OPS):
        torch.testing.assert_close(layer(x, x), wanted)
    assert wanted[0].isfinite().all() and fused("LoRA adapter") == {None: 1}
