import dataclasses

import peft
import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.ops.gemm.epilogue_ops import gated_gemm
from flag_gems.runtime import calls, policy, tuning
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.tuning_table import Entry
from tests.harness import Tensors, assert_accurate, every_form, running_as
from tests.models import tiny

OPS = ("gated", "gated_gemm")


def run(mlp, x, form=None):
    """What was launched, once the result is known to be stock PyTorch's."""
    wanted = mlp(x)
    with running_as(form, ops=OPS) as witness:
        got = mlp(x)
    assert got.dtype == wanted.dtype
    assert_accurate(got, wanted.cpu().double(), roundings=4)
    return witness.kernels


def first_mlp(family="llama", **settings):
    return tiny(family, layers=1, **settings).model.layers[0].mlp


@every_form
@pytest.mark.parametrize(("family", "settings"), [("llama", {"mlp_bias": True}), ("gemma2", {})])
@torch.no_grad()
def test_both_projections_and_the_gate_are_one_launch(family, settings, form):
    mlp, r = first_mlp(family, **settings), Tensors()
    for name, parameter in mlp.named_parameters():
        if "bias" in name:
            parameter += r(len(parameter))
    x = r(2, 40, 32)
    assert run(mlp, x, form) == ["gemm"]
    with torch.autocast(x.device.type, torch.bfloat16):
        assert run(mlp, x, form) == ["gemm"]


def test_a_call_that_needs_a_gradient_keeps_its_projections():
    mlp, x = first_mlp(), Tensors()(5, 32)
    assert run(mlp, x) == ["map_gated"]
    mlp.requires_grad_(False)
    assert run(mlp, x) == ["gemm"]
    assert run(mlp, x.requires_grad_()) == ["map_gated"]


@torch.no_grad()
def test_a_projection_that_is_hooked_adapted_or_subclassed_is_called():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, subclassed = first_mlp(), first_mlp()
    hooked.up_proj.register_forward_hook(lambda _, args, result: result + 1)
    subclassed.gate_proj.__class__ = Doubled
    adapters = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny(layers=1), adapters).model.model.layers[0].mlp
    assert [run(mlp, Tensors()(5, 32)) for mlp in (hooked, subclassed, adapted)] == [[], *[["map_gated"]] * 2]


@torch.no_grad()
def test_weights_that_lie_differently_are_multiplied_apart():
    mlp = first_mlp()
    mlp.up_proj.weight.data = mlp.up_proj.weight.T.contiguous().T
    assert run(mlp, Tensors()(5, 32)) == ["map_gated"]


@torch.no_grad()
def test_only_projections_of_one_tensor_with_no_other_use_are_joined():
    mlp = first_mlp()

    class OfTwoTensors(type(mlp)):
        def forward(self, x):
            return self.act_fn(self.gate_proj(x)) * self.up_proj(x + 1)

    class GateUsedAgain(type(mlp)):
        def forward(self, x):
            return self.act_fn(gate := self.gate_proj(x)) * self.up_proj(x) + gate

    for mlp.__class__ in (OfTwoTensors, GateUsedAgain):
        assert run(mlp, Tensors()(5, 32)) == ["map_gated"]


@pytest.mark.parametrize(("ours", "fused"), [(None, False), (101.0, False), (90.0, True)])
@torch.no_grad()
def test_auto_fuses_only_where_a_table_has_it_ahead(ours, fused, monkeypatch):
    mlp, x = first_mlp(), Tensors()(5, 32)
    monkeypatch.setattr(policy, "LEAST_LAYER_ELEMENTS", 0)
    monkeypatch.setattr(policy, "_HOST_SECONDS_PER_STEP", 0)
    with running_as(ops=OPS), monkeypatch.context() as patch:
        args = (x, mlp.gate_proj.weight, mlp.up_proj.weight, None, None, "silu")
        choice = current_engine().plan(gated_gemm, args, {}, x.device, weighs_speed=False).choice
        entry = ours and Entry(dataclasses.asdict(choice.variant), ours, 100.0)
        patch.setattr(tuning.Evidence, "verdict", lambda self, target, op, plan: entry)
        patch.setattr(tuning.Evidence, "user_covers", lambda self, target, op: bool(entry))
        patch.setattr(calls, "settings", dataclasses.replace(calls.settings, weighs_speed=True))
        mlp(x)
    assert set(flag_gems.stats()) == {"gated_gemm" if fused else "gated"}
