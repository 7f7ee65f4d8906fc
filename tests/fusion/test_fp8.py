"""`precision="fp8"` under unchanged scripts."""

import contextlib
import copy
import io
import json
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flag_gems
from flag_gems.cli.main import main
from flag_gems.fusion import account, choices
from flag_gems.ops.fp8 import weights
from flag_gems.ops.fp8.rows import E4M3
from flag_gems.runtime import calls, policy
from tests.fusion.test_quantized_layers import BF16, errors, fused
from tests.harness import DEVICE, running_as
from tests.models import step, tiny, tokens
from tests.ops.test_quantized import needs_fp8
from tests.replay.scripts import with_lora
from tests.unpadding import scripts as padded

pytestmark = needs_fp8
OPS = ("gemm", "gated", "clamped_gated", "rms_norm", "native_layer_norm", "skip_layer_norm", "fused_experts")
SITE = "FP8 matmul"


def in_fp8(**options):
    return flag_gems.use_gems(include=OPS, precision="fp8", strict=True, **options)


@contextlib.contextmanager
def by_references(keep=False):
    """Far faster than the interpreter. Gives each call's name and, with `keep`, its first tensor."""
    made = []

    def prepare(op, args, kwargs=calls.NO_KEYWORDS, *_, **__):
        if op.aten and not op.is_composite:
            return None
        made.append((op.name, args[0] if keep else None))
        return torch.autocast(DEVICE, enabled=False)(lambda _: op.reference(*args, **kwargs)), None

    with mock.patch.object(calls, "prepare", prepare):
        yield made


@pytest.fixture
def made():
    with by_references() as found:
        yield found


def count(made, name):
    return sum(each == name for each, _ in made)


def small(family="llama", dtype=torch.float32, layers=1, **settings):
    return tiny(family, dtype, layers, initializer_range=0.05, **settings)


def seeded_step(model, context=contextlib.nullcontext):
    torch.manual_seed(1)
    with context():
        return [x.detach().float() for x in (*step(model, tokens(), use_cache=False), torch.rand(3))]


def assert_near_stock(model, context=contextlib.nullcontext):
    """Near, and yet not as near as unquantised arithmetic is."""
    wanted = seeded_step(model, context)
    with in_fp8():
        got = seeded_step(model, context)
    sizes = torch.stack([x.norm().cpu() for x in wanted])
    found = errors([x.cpu() for x in got], [x.cpu() for x in wanted])
    found = found[sizes > sizes.median() / 1000]  # A key's bias has no gradient but rounding.
    assert found[1] < 0.01 and found[-1] == 0 and 0.02 < found.median() < 0.15 and found.max() < 0.25, found
    return got


def reasons():
    return dict(account.summary().sites[SITE])


def test_full_fine_tuning_runs_on_our_kernels_and_keeps_every_other_fusion():
    model = small()
    with flag_gems.use_gems(include=OPS):
        seeded_step(model)
    plain = fused()
    flag_gems.reset_stats()
    assert_near_stock(model)
    assert fused() == plain | {SITE: 7}
    ran = {name: x.triton for name, x in flag_gems.stats().items() if "fp8" in name or "scaled" in name}
    norms = {"fp8_norm": 4, "fp8_norm_backward": 2, "fp8_gated": 1, "fp8_gated_backward": 1}
    assert ran == norms | {"row_scaled_mm": 3 * 7, "fp8_transpose": 2 * 7}


def test_lora_in_bf16_runs_on_our_kernels():
    assert_near_stock(with_lora(small(dtype=torch.bfloat16)), BF16)
    assert fused()["LoRA adapter"] == fused()[SITE] == 7
    assert flag_gems.stats()["row_scaled_mm"].triton == 7 + 4  # The first input has no gradient.


@pytest.mark.parametrize(
    ("build", "context", "sites"),
    [
        (lambda: small(attention_bias=True, mlp_bias=True), BF16, 7),
        (lambda: with_lora(small(), lora_dropout=0.25), contextlib.nullcontext, 7),
        (lambda: small("qwen3_moe", num_experts_per_tok=4), contextlib.nullcontext, 5),
        pytest.param(lambda: small("gpt2"), contextlib.nullcontext, 4, marks=pytest.mark.slow),
        pytest.param(lambda: small("phi3"), contextlib.nullcontext, 4, marks=pytest.mark.slow),
        pytest.param(
            lambda: small("gpt_oss", num_experts_per_tok=4, layer_types=["full_attention"]),
            contextlib.nullcontext,
            5,
            marks=pytest.mark.slow,
        ),
    ],
    ids=[
        "fp32 weights under autocast",
        "fp32 LoRA with dropout",
        "experts",
        "gpt2",
        "phi3",
        "gpt-oss",
    ],
)
def test_other_models(build, context, sites, made):
    assert_near_stock(build(), context)
    assert fused()[SITE] == sites


@pytest.mark.slow
def test_bert_has_its_output_layer_in_a_captured_module_and_keeps_it_unquantised(made):
    model, ids = small("bert"), tokens()
    wanted = model(ids).logits
    with in_fp8():
        assert 1e-4 < errors([model(ids).logits], [wanted]) < 0.1
    assert reasons() == {None: 7, "it widens the layer's result, as an output layer does": 1}
    assert count(made, "fp8_norm")


class Block(nn.Module):
    def __init__(self, width=32, inner=64):
        super().__init__()
        self.norm, self.router = nn.RMSNorm(width), nn.Linear(width, 16, bias=False)
        self.gate, self.up, self.down = (
            nn.Linear(width, inner),
            nn.Linear(width, inner),
            nn.Linear(inner, width),
        )
        self.odd, self.pair = nn.Linear(width, 24), nn.Sequential(nn.Linear(width, 16), nn.Linear(16, width))
        self.to(DEVICE)

    def forward(self, x):
        x = self.norm(x)
        y = self.down(F.silu(self.gate(x)) * self.up(x))
        return y, self.router(x).softmax(-1).topk(2).values, self.odd(x), self.pair(x) * x


class Mlp(nn.Module):
    def __init__(self, width=32, inner=64):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = (
            nn.Linear(*x) for x in ((width, inner), (width, inner), (inner, width))
        )
        self.to(DEVICE)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def fresh_mlp():
    """It shares no graph with an earlier one."""
    return type("Fresh", (Mlp,), {"forward": lambda self, x: Mlp.forward(self, x)})()


def rows(count=8, width=32, **options):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(2)).to(DEVICE, **options)


def test_routers_adapters_and_odd_widths_stay_unquantised_and_say_why(made):
    block, x = Block(), rows()
    wanted = block(x)
    with in_fp8():
        found = errors(block(x), wanted)
        flag_gems.report(printed := io.StringIO())
    assert found[0] > 0.01 and found[1:].max() < 1e-5
    assert reasons() == {
        None: 3,
        "it is a router": 1,
        "its widths are no multiples of 16": 1,
        "it is half of a low-rank pair, as an adapter's layers are": 2,
    }
    assert "3 of 7" in printed.getvalue()


class WrittenAsMatmuls(Mlp):
    def forward(self, x):
        y = F.silu(x @ self.gate.weight.T) * (x @ self.up.weight.t())
        y = y @ self.down.weight.T
        y += x
        return y


def test_matmuls_with_a_parameter_are_layers_too(made):
    model, x = WrittenAsMatmuls(), rows()
    wanted = model(x) - x
    with in_fp8():
        assert 0.02 < errors([model(x) - x], [wanted]) < 0.1
    assert reasons() == {None: 2, "one of its tensors is changed in place, or its calls cannot be moved": 1}


def test_a_layer_too_small_to_gain_stays_in_16_bits(made, monkeypatch):
    monkeypatch.setattr(choices, "current_policy", lambda: policy.Policy(auto=True, weighs_speed=True))
    monkeypatch.setattr(policy, "LEAST_LAYER_ELEMENTS", 0)
    monkeypatch.setattr("flag_gems.fusion.costs.least_elements", lambda *_: 0)
    narrow, wide = Mlp(), Mlp(1024, 1024)
    with in_fp8():
        assert errors([narrow(rows())], [Mlp.forward.__wrapped__(narrow, rows())]) < 1e-5
        assert reasons() == {"too narrow to gain": 3} and not count(made, "row_scaled_mm")
        flag_gems.reset_stats()
        wide(rows(8, 1024))
        assert reasons() == {"too few tokens to gain": 3}
        monkeypatch.setattr(policy, "LEAST_FP8_MULTIPLY_ADDS", 2**30)
        wide(rows(1024, 1024))
        assert reasons() == {None: 3}


def test_it_is_never_a_default_and_patch_asks_for_one_model(made):
    ours, other, x = Mlp(), Mlp(), rows()
    wanted = other(x)
    assert flag_gems.patch(ours, precision="fp8").changed["down"] == SITE
    flag_gems.patch(other)
    assert errors([ours(x)], [wanted]) > 0.01 > 1e-5 > errors([other(x)], [wanted])
    flag_gems.enable(precision="fp8")
    assert torch.equal(other(x), ours(x))
    flag_gems.enable()
    assert errors([other(x)], [wanted]) < 1e-5


ENTRIES = [
    flag_gems.enable,
    flag_gems.use_gems,
    lambda **options: flag_gems.only_enable(include="gemm", **options),
    lambda **options: flag_gems.patch(Mlp(), **options),
]


@pytest.mark.parametrize("ask", ENTRIES)
def test_a_bad_request_is_an_error_that_names_the_cause(ask):
    with pytest.raises(ValueError, match="precision is 'fp4'; it must be None or 'fp8'"):
        ask(precision="fp4")
    on_an_a100 = running_as(limits={"dtypes": frozenset(["bfloat16"]), "name": "sm_80"})
    with (
        on_an_a100,
        pytest.raises(RuntimeError, match=r"needs a chip that multiplies float8.*sm_80 does not"),
    ):
        ask(precision="fp8")
    with pytest.raises(ValueError, match="models=False"):
        flag_gems.enable(precision="fp8", models=False)


def test_a_second_derivative_is_an_error(made):
    with in_fp8(), pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(Mlp()(x := rows().requires_grad_()).sum(), x, create_graph=True)


# The first call's comparison.


@pytest.mark.parametrize(
    ("target", "factor", "message"),
    [
        ("flag_gems.ops.fp8.linear.multiply", 1.5, "further from the unquantised one"),
        ("flag_gems.fusion.sites._conformed", 1.02, "its result 0 differs"),
    ],
    ids=["a wrong scale", "a fault that FP8's rounding would hide"],
)
def test_a_first_call_is_still_compared(target, factor, message, made, monkeypatch):
    module, _, name = target.rpartition(".")
    right = getattr(__import__(module, fromlist=[name]), name)
    monkeypatch.setattr(target, lambda *args, **kwargs: right(*args, **kwargs) * factor)
    model = fresh_mlp()
    with in_fp8(), pytest.raises(flag_gems.FallbackError, match=message):
        model(rows())


# What is read, kept and saved.


@pytest.mark.parametrize(
    ("build", "weight_passes", "other_passes"),
    [
        (small, 7, 5),
        (lambda: with_lora(small()), 0, 5),
        (lambda: small("qwen3_moe", num_key_value_heads=2), 6, 5),
    ],
    ids=["full", "LoRA", "experts"],
)
def test_no_tensor_is_read_twice_to_be_quantised(build, weight_passes, other_passes):
    """No norm or gate makes attention's result, or the gradients of q, k, v and the layer's result."""
    model = build()
    model.enable_input_require_grads()
    with in_fp8():
        with by_references():
            seeded_step(model)
        with by_references(keep=True) as made:
            seeded_step(model)
    read = [x for name, x in made if name == "quantize"]
    assert len({x.data_ptr() for x in read}) == len(read) == weight_passes + other_passes
    assert sum(x.data_ptr() in {y.data_ptr() for y in model.parameters()} for x in read) == weight_passes
    assert all(x.stride(1) == 1 for x in read)  # Strided rows would take two passes.
    assert all(x.dtype == E4M3 for name, x in made if name == "fp8_transpose")


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "LoRA"])
def test_saved_activations_shrink(adapt, made):
    model = adapt(small(dtype=torch.bfloat16, intermediate_size=112))
    model.enable_input_require_grads()

    def saved_bytes(**options):
        with flag_gems.use_gems(include=OPS, **options), BF16():
            y = model.get_decoder()(tokens(4, 64), use_cache=False).last_hidden_state
        seen, saved, pending = {None}, [], [y.grad_fn]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
                names = [x for x in dir(node) if x.startswith("_saved_") or x == "saved_tensors"]
                saved += torch.utils._pytree.tree_leaves([getattr(node, name) for name in names])
        storages = (x.untyped_storage() for x in saved if type(x) is torch.Tensor)
        return sum({x.data_ptr(): x.nbytes() for x in storages}.values())

    assert saved_bytes(precision="fp8") < 0.85 * saved_bytes()


def _through_an_old_alias(weight, alias):
    alias[0][3, 5] = 9


def _copy_in(weight, _):
    with torch.no_grad():
        weight[3, 5] = 9


CHANGES = {
    "in place": _copy_in,
    "through .data": lambda weight, _: weight.data[3, 5:6].fill_(9),
    "a new .data": lambda weight, _: setattr(weight, "data", weight.detach() * 2),
    "an old alias": _through_an_old_alias,
}


@pytest.mark.parametrize("how", CHANGES)
def test_a_frozen_weight_is_quantised_once_and_again_if_it_changes(how, made):
    model, x = Mlp().requires_grad_(False), rows()
    alias = [model.down.weight.data] if how == "an old alias" else []
    with in_fp8():
        before = model(x)
        made.clear()
        assert torch.equal(model(x), before) and count(made, "quantize") == 1 + len(alias)
        CHANGES[how](model.down.weight, alias)
        assert torch.equal(model(x), copy.deepcopy(model)(x)) and not torch.equal(model(x), before)


def test_a_frozen_weight_takes_one_more_byte_until_disable(made):
    model = with_lora(small())
    with in_fp8():
        seeded_step(model)
        kept = [x.rows for x in weights._copies.values()]
        frozen = [x for name, x in model.named_parameters() if "base_layer" in name]
        assert sum(x.values.untyped_storage().nbytes() for x in kept) == sum(x.numel() for x in frozen)
        assert sum(x.scales.numel() for x in kept) == sum(map(len, frozen))
    assert not weights._copies and "data" not in vars(nn.Parameter)


def test_merging_an_adapter_shows(made):
    model, ids = with_lora(small()).eval(), tokens()
    with torch.no_grad(), in_fp8():
        adapted = model(ids).logits
        with model.disable_adapter():
            base = model(ids).logits
        model.merge_adapter()
        merged = model(ids).logits
    assert errors([merged], [adapted]) < 0.25 * errors([merged], [base])


def test_a_script_that_compiles_can_still_use_data(made):
    model, x = Mlp().requires_grad_(False), rows()
    with in_fp8():
        model(x)
        torch.compile(lambda weight: weight.data.mul_(2), backend="aot_eager", fullgraph=True)(
            model.up.weight
        )
        assert torch.equal(model(x), copy.deepcopy(model)(x))


@pytest.mark.parametrize("where", ["a weight", "an activation", "an overflow", "a gradient"])
def test_what_is_not_finite_reaches_the_loss(where):
    """In a graph's first call too, whose comparison must not take that for a fault."""
    model, x = fresh_mlp().half(), rows(dtype=torch.float16)
    with in_fp8():
        with torch.no_grad():
            model.gate.weight[1, 2] = torch.nan if where == "a weight" else 1
            x[3, 4] = {"an activation": torch.inf, "an overflow": 30000}.get(where, 1)
        (loss := model(x).float().mean()).backward(
            torch.tensor(1e9 if where == "a gradient" else 1.0, device=DEVICE)
        )
    assert loss.isfinite() == (where == "a gradient") and not model.up.weight.grad.isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True], ids=["checkpoint", "reentrant"])
def test_checkpointing_gives_the_same_gradients(reentrant, made):
    model = small(layers=2)
    with in_fp8():
        wanted = seeded_step(model)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert errors(seeded_step(model)[:-1], wanted[:-1]).max() < 1e-5
    assert fused()[SITE] == 14


def test_padding_is_still_skipped(made):
    """Scales are by token, so the loss is that of the padded batch. One scale serves a weight's gradient."""

    def results(unpad):
        with flag_gems.use_gems(include=(*OPS, "attention", "cross_entropy"), precision="fp8", unpad=unpad):
            return list(padded.training(steps=2)(small()))

    wanted = results(False)
    flag_gems.reset_stats()
    assert errors(results(None), wanted).max() < 0.03
    assert padded.outcomes() == padded.after_the_first() and fused()[SITE] == 7


def test_flaggems_run_takes_the_keyword(tmp_path, monkeypatch, capsys):
    """`--check` compares each of its kernels with the reference."""
    (script := tmp_path / "train.py").write_text(
        "from tests.fusion.test_fp8 import Mlp, rows\nMlp()(rows().requires_grad_()).sum().backward()"
    )
    for name, value in {"argv": [], "path": list(sys.path)}.items():
        monkeypatch.setattr(sys, name, value)
    monkeypatch.setenv("USE_C_EXTENSION", "0")
    assert main(["run", "--precision", "fp8", "--check", "--json", str(script)]) == 0
    report = json.loads(capsys.readouterr().err.splitlines()[-1])
    assert report["ops"]["row_scaled_mm"]["triton"] == 9 and not report["disagreements"]
