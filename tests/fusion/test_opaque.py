"""A child that cannot be traced is called as it is, once, and the layer around it is still fused."""

import collections
import contextlib
import copy
import functools
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.fusion import account
from tests.families.sweep import difference
from tests.families.tiny import tiny_model
from tests.harness import DEVICE, Tensors, running_as
from tests.models import step, tiny, tokens

OPS = ("gemm", "gated", "rms_norm", "rope")
UNTIL_FUSED = 3
"""Calls: one shows what the children return, and one is compared with the graph."""


def fused():
    return {name: counts[None] for name, counts in account.summary().sites.items()}


def reasons():
    return [reason for _, reason in account.summary().uncaptured]


class Gated(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.dropout, self.factor = dropout, 1.0

    def forward(self, x):
        x = F.dropout(x, self.dropout)
        return x + self.down(F.silu(self.gate(x)) * self.up(x)) * self.factor


def trained(layer, prepare, calls, ours, lengths=None, run=lambda layer, x: layer(x)):
    """Each call's result and gradients, the generator's next draw, and what `prepare` saw."""
    layer, found, seen = copy.deepcopy(layer).to(DEVICE), [], []
    prepare(layer, seen)
    trained.layer = layer  # The report is of layers that are alive.
    torch.manual_seed(3)
    with running_as(ops=OPS) if ours else contextlib.nullcontext() as witness:
        for length in lengths or [5] * calls:
            layer.zero_grad()
            (y := run(layer, x := Tensors()(2, length, 8, grad=True))).square().sum().backward()
            found.append([y, x.grad, *(x.grad for x in layer.parameters())])
    return (found, torch.rand(2, device=DEVICE), seen), witness


def gates_run(layer, prepare, calls=UNTIL_FUSED, **options):
    """Asserts that all is as in stock PyTorch."""
    wanted, _ = trained(layer, prepare, calls, False, **options)
    got, witness = trained(layer, prepare, calls, True, **options)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    return witness.kernels.count("map_gated")


def watching(layer, seen):
    layer.gate.register_forward_pre_hook(lambda module, args: seen.append(args[0].detach().clone()))
    layer.up.register_forward_hook(lambda module, args, out: out * 2 + torch.rand_like(out))
    layer.down.register_full_backward_hook(lambda module, given, _: seen.append(given[0].clone()))


def test_each_hook_runs_once_a_call_on_stocks_values_and_with_its_draws():
    assert gates_run(Gated(dropout=0.3), watching, lengths=[5, 5, 5, 6, 7, 9]) == 3
    assert fused()["gated activation"] == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_them_as_often_as_in_pytorch(reentrant):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    assert gates_run(Gated(dropout=0.3), watching, calls=4, run=run) >= 4


@pytest.mark.parametrize(
    "change",
    [lambda y: y[:, :1], lambda y: y.detach(), lambda y: y.mT.contiguous().mT],
    ids=["shape", "gradient", "strides"],
)
def test_a_result_unlike_the_earlier_ones_is_finished_by_the_layers_own_code(change):
    def changing(layer, seen):
        def hook(module, args, out):
            seen.append(len(seen))
            return change(out) if len(seen) > UNTIL_FUSED else out

        layer.down.register_forward_hook(hook)
        layer.gate.register_forward_hook(lambda module, args, out: out + torch.rand_like(out))

    # The third call, the fourth until it stops, and the seventh on a new graph.
    assert gates_run(Gated(dropout=0.3), changing, calls=7) == 3


class Reading(Gated):
    def forward(self, x):
        return super().forward(x) + self.kept


def keeping_a_tensor(layer, seen):
    layer.down.register_forward_hook(lambda module, args, out: setattr(layer, "kept", out.detach()))


def counting(layer, seen):
    layer.down.register_forward_hook(lambda *_: setattr(layer, "factor", layer.factor + 1))


def overwriting(layer, seen):
    layer.down.register_forward_pre_hook(lambda module, args: args[0].mul_(2))


@pytest.mark.parametrize(
    ("kind", "prepare", "reason"),
    [
        (Reading, keeping_a_tensor, "reads a tensor attribute"),
        (Gated, counting, "changes what the layer reads"),
        (Gated, overwriting, "changes its input in place"),
    ],
)
def test_a_hook_whose_effect_the_layer_reads_keeps_the_layers_own_code(kind, prepare, reason):
    assert gates_run(kind(), prepare) == 0
    assert any(reason in x for x in reasons()), reasons()


def test_a_hook_that_is_removed_gives_the_whole_graph_back():
    layer, x = Gated().to(DEVICE), Tensors()(2, 5, 8, grad=True)
    with running_as(ops=OPS):
        with layer.up.register_forward_hook(lambda *_: None):
            for _ in range(UNTIL_FUSED):
                layer(x)
        assert "projections of one input" not in fused()
        layer(x)
    assert account.summary().sites["projections of one input"] == {None: 1}


def test_a_child_in_which_tracing_stops_is_called_as_it_is():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    layer = Gated()
    layer.gate, layer.up = Branching(8, 16), Branching(8, 16)
    assert gates_run(layer, lambda *_: None) == 1


def assert_stocks(model, steps=2, **inputs):
    """The second step is fused throughout if there are two layers of one structure."""
    wanted = dict(enumerate(step(model, tokens(), **inputs)))
    with running_as(ops=OPS):
        for _ in range(steps):
            flag_gems.reset_stats()
            assert difference(dict(enumerate(step(model, tokens(), **inputs))), wanted) is None


def test_a_model_that_was_asked_for_its_hidden_states():
    model = tiny()
    wanted = model(tokens(), output_hidden_states=True).hidden_states
    assert_stocks(model)
    assert [fused()[x] for x in ("RoPE", "gated activation", "residual add with its norm")] == [2, 2, 2]
    with running_as(ops=OPS):
        got = model(tokens(), output_hidden_states=True).hidden_states
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)


def test_hooks_on_every_projection_as_tensor_parallelism_has_them():
    model, calls = tiny(), collections.Counter()
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda module, args, out: calls.update([module]))
    assert_stocks(model, use_cache=True)
    assert list(calls.values()) == [3] * 14
    assert [fused()[x] for x in ("RoPE", "gated activation", "residual add with its norm")] == [2, 2, 2]


def test_weights_that_accelerate_offloads():
    accelerate = pytest.importorskip("accelerate")
    model = tiny().eval()
    with torch.no_grad():
        wanted = model(tokens()).logits
        accelerate.cpu_offload(model, execution_device=torch.device(DEVICE))
        with running_as(ops=OPS):
            for _ in range(2):
                torch.testing.assert_close(model(tokens()).logits, wanted, rtol=1e-3, atol=1e-4)
    assert [fused()[x] for x in ("RoPE", "gated activation", "RMSNorm")] == [2, 2, 5]
    assert model.model.layers[0].mlp.up_proj.weight.is_meta


def test_a_hybrids_layers_are_fused_around_their_linear_attention():
    model = tiny_model("qwen3_5_text").to(DEVICE)
    assert_stocks(model, steps=UNTIL_FUSED, use_cache=True)
    assert fused()["residual add with its norm"] == 2
    (reason,) = (reason for name, reason in account.summary().uncaptured if name == "Qwen3_5GatedDeltaNet")
    assert ("flash-linear-attention" in reason) == (importlib.util.find_spec("fla") is None)


class ScaledTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.scale = nn.Linear(8, 8), nn.Linear(8, 8), 2.0

    def forward(self, x):
        before = x * self.scale
        return before + torch.nn.functional.silu(self.gate(x)) * self.up(x) * self.scale


def test_a_hook_that_first_changes_a_number_in_a_later_call_is_seen_at_once():
    def results():
        torch.manual_seed(0)
        layer, x, calls = ScaledTwice().to(DEVICE), torch.randn(2, 3, 8).to(DEVICE), []

        def hook(*_):
            calls.append(1)
            if len(calls) == 5:
                layer.scale = 7.0

        layer.gate.register_forward_hook(hook)
        return [layer(x) for _ in range(6)], len(calls)

    wanted = results()
    with running_as(ops=("gated",)):
        torch.testing.assert_close(results(), wanted)
    assert flag_gems.stats()["gated"].triton >= 2
