"""Capturing a layer changes nothing that a script can see, costs little, and is reported."""

import gc
import io
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

import flag_gems
from flag_gems.fusion import account, captures, dynamo
from tests.families.sweep import compare, difference, fusing
from tests.fusion import handwritten
from tests.fusion.test_patterns import Calling, unit
from tests.harness import DEVICE, Tensors, running_as, with_gradients
from tests.models import step, tiny, tokens


@pytest.fixture
def captured(monkeypatch):
    """The class of each layer that Dynamo is asked for. No graph of another test's is at hand."""
    classes, capture = [], dynamo.Tracer.capture

    def noted(tracer, arguments, *rest):
        classes.append(type(arguments["module"]).__name__)
        return capture(tracer, arguments, *rest)

    monkeypatch.setattr(dynamo.Tracer, "capture", noted)
    monkeypatch.setattr("flag_gems.fusion.discovery._captures", {})
    return classes


def fused_sites():
    return {name: counts[None] for name, counts in account.summary().sites.items()}


def assert_same(got, wanted):
    assert difference(dict(enumerate(got)), dict(enumerate(wanted))) is None


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is torch.rsqrt else result


CHANGES = {
    "rotate_half": lambda layer: mock.patch.object(modeling_llama, "rotate_half", lambda x: x.flip(-1)),
    "nn.Linear.forward": lambda layer: mock.patch.object(
        nn.Linear, "forward", lambda self, x: F.linear(x, self.weight.round(decimals=1))
    ),
    "F.linear": lambda layer: mock.patch.object(F, "linear", lambda x, weight, bias=None: x @ weight.T / 2),
    "F.silu": lambda layer: mock.patch.object(F, "silu", lambda x, inplace=False: x.relu()),
    "torch.rsqrt": lambda layer: mock.patch.object(torch, "rsqrt", torch.reciprocal),
    "a norm's class": lambda layer: mock.patch.object(
        type(layer.input_layernorm), "forward", lambda self, x: x * self.weight
    ),
    "one norm": lambda layer: mock.patch.object(
        layer.input_layernorm, "forward", lambda x: x * layer.input_layernorm.weight
    ),
    "an epsilon": lambda layer: mock.patch.object(layer.input_layernorm, "variance_epsilon", 1.0),
    "an activation": lambda layer: mock.patch.dict(layer.mlp._modules, act_fn=nn.Tanh()),
    "a hook": lambda layer: layer.mlp.up_proj.register_forward_hook(lambda module, args, out: out * 3),
    "a hook before": lambda layer: layer.mlp.register_forward_pre_hook(lambda module, args: args[0] * 3),
    "a backward hook": lambda layer: layer.mlp.register_full_backward_hook(
        lambda module, given, _: (given[0] * 3,)
    ),
    "a global hook": lambda layer: nn.modules.module.register_module_forward_hook(
        lambda module, args, out: out * 3 if module is layer.mlp.up_proj else None
    ),
    "a function mode": lambda layer: Doubling(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_script_changes_after_the_capture_runs(change):
    model, ids = tiny(layers=1), tokens()
    layer = model.model.layers[0]
    with CHANGES[change](layer):
        wanted = step(model, ids)
    with fusing():
        plain = step(model, ids)
        assert fused_sites()["RoPE"] == 1
        with CHANGES[change](layer):
            assert_same(step(model, ids), wanted)
        assert_same(step(model, ids), plain)
    assert difference(dict(enumerate(plain)), dict(enumerate(wanted)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_a_layer_that_cannot_be_captured_runs_as_it_is_and_is_tried_once(captured, capsys):
    def printing(x):
        print(float(x.detach().sum()) > 1e9)
        return unit(x)

    layers, x = [Calling(printing), Calling(lambda x: unit(Reversed.apply(x)))], Tensors()(3, 16, grad=True)
    with running_as(ops=["rms_norm"]) as ran:
        for _ in range(3):
            for layer in layers:
                torch.testing.assert_close(layer(x), unit(x))
    assert (len(captured), ran.launches, capsys.readouterr().out) == (2, [], "False\n" * 3)
    assert all(isinstance(account.outcome_of(layer), str) for layer in layers)


def test_a_layers_side_effects_happen_once_and_it_is_not_told_that_it_is_compiled():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            if not torch.compiler.is_compiling():
                self.calls += 1
                self.last = x * 2
            return unit(x)

    layer, x = Counting(), Tensors()(3, 16)
    with running_as(ops=["rms_norm"]) as ran:
        for scale in range(1, 7):
            layer(x * scale)
    # The count is the class's, then a constant, and then varies. No graph's first call is fused.
    assert (layer.calls, len(ran.launches)) == (6, 3) and torch.equal(layer.last, x * 12)


def test_a_bad_call_gives_pytorchs_error_and_the_next_is_fused():
    norm = modeling_llama.LlamaRMSNorm(24).to(DEVICE)
    with running_as(ops=["rms_norm"]) as ran:
        with pytest.raises(RuntimeError, match="size of tensor a"):
            norm(Tensors()(3, 5))
        norm(Tensors()(3, 24))
    assert ran.kernels == ["norm"]


def test_modes_that_a_layer_enters_are_left_when_it_raises():
    def picking(x, index):
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            return unit(x)[index]

    x = Tensors()(3, 16)
    with running_as(ops=["rms_norm"]), mock.patch("flag_gems.fusion.patterns.norm.rms_norm_op") as op:
        op.attempt.side_effect = MemoryError
        with pytest.raises(MemoryError):
            Calling(picking)(x, 0)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(DEVICE)


def test_the_scripts_own_compiler_is_undisturbed():
    graphs, settings = [], torch._dynamo.config.get_config_copy()

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    model, ids, runs = tiny(layers=2), tokens(), []
    wanted = step(model, ids, use_cache=False)
    with fusing():
        step(model, ids, use_cache=False)
        assert torch._dynamo.config.get_config_copy() == settings
        torch.compiler.reset()
        assert_same(step(model, ids, use_cache=False), wanted)
        for layer in model.model.layers:
            layer.mlp.compile(backend=backend, fullgraph=True)
        assert_same(step(model, ids, use_cache=False), wanted)
        assert (len(graphs), len(runs)) == (1, 2)
        compiled = torch.compile(lambda x: x.sin(), backend=backend)
        Calling(lambda x: unit(compiled(x)))(Tensors()(3, 16))
        assert (len(graphs), len(runs)) == (2, 3)


def test_a_compiled_model_with_a_graph_break_gets_the_graphs_that_it_gets_without_us():
    def graphs_of(model):
        sizes = []
        torch.compiler.reset()
        compiled = torch.compile(
            model, backend=lambda graph, inputs: sizes.append(len(graph.graph.nodes)) or graph
        )
        compiled(tokens())
        return sizes

    model = handwritten.Decoder("gpt-fast").to(DEVICE)
    model.blocks[0].w1.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    wanted = graphs_of(model)
    assert len(wanted) > 2
    with flag_gems.use_gems(include=["rms_norm", "rope", "gated"]):
        assert graphs_of(model) == wanted
    assert not flag_gems.stats()


class Scriptable(nn.Module):
    def forward(self, x):
        return F.silu(x) * x.flip(0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_fused_layer_can_be_scripted_traced_and_exported():
    layer, x = Scriptable(), Tensors()(3, 16)
    with running_as(ops=["gated"]) as ran:
        wanted = layer(x)
        others = [torch.export.export(layer, (x,)).module()]
        if hasattr(torch.jit, "script"):
            others += [torch.jit.script(layer), torch.jit.trace(layer, x, check_trace=False)]
        for other in others:
            torch.testing.assert_close(other(x), wanted)
    assert len(ran.launches) == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerates_hooks_run_around_fused_layers(when, captured):
    hooks = pytest.importorskip("accelerate.hooks")
    model, ids = tiny(layers=3), tokens()
    wanted = step(model, ids)
    with fusing():
        if when == "after":
            step(model, ids)
        for module in model.modules():
            hooks.add_hook_to_module(module, hooks.AlignDevicesHook(execution_device=torch.device(DEVICE)))
        flag_gems.reset_stats()
        captured.clear()
        assert_same(step(model, ids), wanted)
    assert [fused_sites()[name] for name in ("RMSNorm", "RoPE", "gated activation")] == [7, 3, 3]
    assert captured.count("LlamaDecoderLayer") == 2  # Whole, and then around its children.


@pytest.mark.parametrize("use_cache", [False, True])
def test_captures_grow_with_neither_layers_nor_lengths(use_cache, captured):
    model = tiny(layers=4)
    with flag_gems.use_gems(include=["rms_norm", "rope"]):
        for length in (5, 6, 7, 9):
            model(tokens(2, length), use_cache=use_cache)
    assert sorted(captured) == [*["LlamaDecoderLayer"] * 2, *["LlamaRMSNorm"] * 2, "LlamaRotaryEmbedding"]
    assert flag_gems.stats()["rope"].triton == 16


def test_decoding_captures_nothing(captured):
    model, prompt = tiny().eval(), tokens(2, 5)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    wanted = model.generate(prompt, **settings)
    report = flag_gems.patch(model)
    assert torch.equal(model.generate(prompt, **settings), wanted)
    assert sorted(captured) == ["LlamaDecoderLayer", "LlamaRMSNorm", "LlamaRotaryEmbedding"]
    assert report.changed["model.layers.1.self_attn"] == "RoPE"


def test_a_value_that_changes_with_every_call_ends_the_capturing(captured, monkeypatch):
    monkeypatch.setattr(captures, "_MOST_CAPTURES", 3)
    layer, x = Calling(lambda x, scale: unit(x) * scale), Tensors()(3, 16)
    with running_as(ops=["rms_norm"]):
        for scale in (0.5, 1.5, 2.5, 3.5, 4.5):
            torch.testing.assert_close(layer(x, scale), unit(x) * scale)
    assert len(captured) == 3


def test_a_loop_over_tokens_is_given_up_early(monkeypatch):
    monkeypatch.setattr(dynamo, "_MOST_NODES", 50)
    layer = Calling(lambda x: torch.stack([unit(row) for row in x]))
    with running_as(ops=["rms_norm"]):
        layer(Tensors()(100, 16))
    assert account.outcome_of(layer) == "it makes over 50 calls"


def test_a_layer_that_cannot_gain_keeps_its_own_method():
    class Activated(nn.Module):
        def forward(self, x):
            return F.silu(x) + 1

    forward, layer = Activated.forward, Activated()
    with running_as(ops=["gated"]):
        layer(Tensors()(3, 16))
        assert Activated.forward is forward and layer._compiled_call_impl is None


def test_a_script_with_nothing_to_fuse_never_loads_our_use_of_dynamo():
    script = """
import sys, torch, flag_gems
class Block(torch.nn.Linear):
    def forward(self, x):
        return x + super().forward(x).relu()
flag_gems.enable()
Block(4, 4).to(flag_gems.device)(torch.ones(2, 4, device=flag_gems.device))
assert "flag_gems.fusion.dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_graphs_keep_no_model_alive(captured):
    model = tiny(layers=1)
    with fusing():
        step(model, tokens())
    weights = [weakref.ref(x) for x in model.parameters()]
    del model
    gc.collect()
    assert captured and not any(x() is not None for x in weights)


def test_the_report_opens_with_the_model():
    model = tiny(layers=2)
    model.lm_head = nn.Sequential(model.lm_head)
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)
    with fusing():
        step(model, tokens())
    with mock.patch.dict("os.environ", COLUMNS="200"):
        flag_gems.report(text := io.StringIO())
    lines = [" ".join(line.split()) for line in text.getvalue().splitlines()]
    assert lines[1] == "fusion sites fused why not"
    assert {
        "RMSNorm 5 of 5",
        "RoPE 2 of 2",
        "output layer with cross-entropy 0 of 1 its output layer is not nn.Linear, bare or with LoRA, "
        "but holds a Sequential (1, such as LlamaForCausalLM)",
        "LlamaMLP 1 its act_fn has hooks (such as model.layers.1.mlp)",
    } <= set(lines)


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_loss_that_cannot_be_honoured_says_so(strict):
    model = tiny(layers=1)
    model.lm_head = nn.Sequential(model.lm_head)
    said = (
        pytest.raises(flag_gems.FallbackError, match="holds a Sequential")
        if strict
        else pytest.warns(match="holds a Sequential")
    )
    with flag_gems.use_gems(include=["cross_entropy"], fused_loss=True, strict=strict), said:
        step(model, tokens())


def test_a_fused_loss_is_counted_under_the_name_that_selects_it():
    with flag_gems.use_gems(include=["cross_entropy"]):
        step(tiny(layers=1), tokens())
    assert flag_gems.stats()["cross_entropy"].triton == 1


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has none")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_pytorchs_linear_cross_entropy(reduction):
    new, target = Tensors(), torch.tensor([1, 7, 3, 3, 0], device=DEVICE)

    def loss(x, weight, bias):
        options = {"reduction": reduction, "ignore_index": 3, "label_smoothing": 0.1}
        return F.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)

    inputs = new(5, 16, grad=True), new(9, 16, grad=True), new(9, grad=True)
    wanted = with_gradients(loss, *inputs)
    with running_as(ops=["cross_entropy"]):
        torch.testing.assert_close(with_gradients(loss, *inputs), wanted)
        with pytest.raises(RuntimeError, match="in_features"):
            loss(new(5, 15), *inputs[1:])
    assert flag_gems.stats()["cross_entropy"].triton


NORM, RESIDUAL, ROPE, GATE = "RMSNorm", "residual add with its norm", "RoPE", "gated activation"


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("gpt_oss", {NORM: 5, ROPE: 2, "experts": 2, "attention written out": 2}),
        ("qwen3_5_text", {NORM: 8, ROPE: 1, GATE: 3}),
        ("deepseek_v3", {NORM: 9, ROPE: 2, GATE: 2, "experts": 1}),
        ("llama4_text", {ROPE: 1, GATE: 4}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gemma4_text", {NORM: 18, ROPE: 4, GATE: 4}),
                ("glm4", {NORM: 9, RESIDUAL: 2, ROPE: 2, GATE: 2}),
                ("olmo3", {NORM: 9, ROPE: 2, GATE: 2}),
                ("smollm3", {NORM: 5, RESIDUAL: 2, ROPE: 1, GATE: 2}),
                ("granite", {NORM: 5, RESIDUAL: 2, ROPE: 2, GATE: 2}),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_this_years_families(family, wanted):
    result = compare(family)
    assert (result.verdict, result.detail) == ("matches", "")
    wanted = wanted | {"output layer with cross-entropy": 1}
    assert {name: result.sites.get(name, {}).get(None) for name in wanted} == wanted


@pytest.mark.parametrize("of_the_class", [False, True])
def test_a_norms_method_that_is_patched_later_runs(of_the_class):
    model, ids = tiny("gemma", layers=1), tokens()
    norm = model.model.layers[0].input_layernorm
    change = mock.patch.object(type(norm) if of_the_class else norm, "_norm", lambda *args: args[-1])
    with change:
        wanted = step(model, ids)
    with fusing():
        step(model, ids)
        with change:
            assert_same(step(model, ids), wanted)


def test_layers_are_fused_under_a_default_device():
    model = tiny(layers=1)
    wanted = step(model, tokens())
    with running_as(ops=("rope", "gated")), torch.device(DEVICE):
        got = step(model, tokens())
    assert_same(got, wanted)
    assert fused_sites()["RoPE"] == fused_sites()["gated activation"] == 1
