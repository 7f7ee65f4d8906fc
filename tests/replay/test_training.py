"""Replayed layers give stock's values, through all that a training script does."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import flag_gems
from flag_gems.fusion.replay import layer_call, pace, padding, passes, pool, state
from tests.fusion.handwritten import Decoder
from tests.fusion.test_quantized_layers import qlora
from tests.harness import DEVICE, INTERPRETED
from tests.models import tiny, tokens
from tests.replay.scripts import (
    FUSED,
    OPS,
    assert_as_stock,
    loss_of,
    outcomes,
    replaying,
    training,
    update,
    with_lora,
)

WITH_ATTENTION = (*OPS, "attention")


def test_full_fine_tuning_replays_from_its_fourth_step_and_counts_its_kernels():
    assert assert_as_stock(training(6), ops=FUSED)["replayed"] >= 2 * 3
    counts = flag_gems.stats()
    assert counts["rope"].triton >= 2 * 6 and counts["rope_backward"].triton == 2 * 6


def test_a_replayed_step_runs_no_python_of_a_layer(monkeypatch):
    model = tiny()
    with replaying():
        list(training(4)(model))
        monkeypatch.setattr(layer_call.LayerCall, "run", None)
        flag_gems.reset_stats()
        list(training(2)(model))
    assert outcomes() == {"replayed": 4}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_lora_under_autocast_with_accumulation_clipping_and_a_scaler(dtype):
    def script(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(DEVICE, 64.0)
        for step in range(3):
            for part in range(2):
                with torch.autocast(DEVICE, dtype):
                    yield (loss := loss_of(model, 2 * step + part))
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            yield nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            yield torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)

    tolerance = 16 * torch.finfo(dtype).eps
    assert assert_as_stock(script, with_lora(tiny(layers=1)), (*OPS, "gemm"), tolerance)["replayed"] >= 3


def test_a_handwritten_model():
    def loss(model, step):
        return model(tokens(seed=step)).square().mul(torch.arange(32, device=DEVICE)).mean()

    torch.manual_seed(0)
    assert assert_as_stock(training(loss_of=loss), Decoder("gpt-fast").to(DEVICE))["replayed"] >= 4


LENGTHS = (30, 29, 31, 18, 25, 32, 9, 21, 14)


def with_changing_lengths(model, step, layout="dense"):
    length = LENGTHS[step]
    places = torch.arange(length, device=DEVICE)
    cut = 3 + step
    inputs = {
        "dense": {},
        "padded": {"attention_mask": torch.stack([places < length - cut // 2, places >= 0]).long()},
        "packed": {"position_ids": torch.stack([places % (length - 2), places % cut])},
    }
    return loss_of(model, step, length, **inputs[layout])


@pytest.mark.parametrize(("layout", "steps"), [("dense", 9), ("padded", 5), ("packed", 5)])
def test_lengths_that_never_repeat_share_a_few_graphs(layout, steps, monkeypatch):
    recorded, record = [], passes.record_forward
    monkeypatch.setattr(
        passes, "record_forward", lambda *args: recorded.append(args[1].residents) or record(*args)
    )
    script = training(steps, functools.partial(with_changing_lengths, layout=layout))
    counts = assert_as_stock(script, ops=OPS if layout == "dense" else WITH_ATTENTION)
    of_layers = sum(len(weights) > 1 for weights in recorded)  # The last norm has one.
    assert counts["replayed"] >= 2 * (steps - 3) and of_layers == (4 if layout == "dense" else 2)


class Mixer(nn.Module):
    """A gated MLP, and one call that may or may not let a token see a later one."""

    def __init__(self, mix):
        super().__init__()
        self.gate, self.up, self.mix = nn.Linear(16, 16), nn.Linear(16, 16), mix

    def forward(self, x):
        return self.mix(nn.functional.silu(self.gate(x)) * self.up(x)) + x


def attend(x, **options):
    return nn.functional.scaled_dot_product_attention(x, x, x, **options)


MIXES = {
    "causal attention": (lambda x: attend(x, is_causal=True), True),
    "a mean over features": (lambda x: x - x.mean(-1, keepdim=True), True),
    "full attention": (lambda x: attend(x), False),
    "a mean over tokens": (lambda x: x - x.mean(1, keepdim=True), False),
    "a softmax over tokens": (lambda x: x.softmax(1), False),
    "a flip": (lambda x: x.flip(1), False),
    "the last token": (lambda x: x + x[:, -1:], False),
    "the length as a number": (lambda x: x / x.shape[1], False),
    "a reshape across tokens": (lambda x: x.reshape(2, 16, -1).transpose(1, 2), False),
}


@pytest.mark.parametrize("name", MIXES)
def test_a_length_is_rounded_up_only_where_no_token_sees_a_later_one(name):
    mix, is_causal = MIXES[name]

    def loss(model, step):
        return model(torch.randn(2, (13, 14, 12, 11, 10, 9, 9)[step], 16).to(DEVICE)).square().mean()

    counts = assert_as_stock(training(7, loss), Mixer(mix).to(DEVICE))
    # Unrounded, only the length that comes twice can be replayed.
    assert counts["replayed"] >= 3 if is_causal else counts["replayed"] <= 1 and counts.total() == 7


@pytest.mark.slow
def test_dropout_draws_what_eager_draws_and_keeps_its_lengths():
    def loss(model, step):
        return loss_of(model, step, (12, 12, 12, 12, 11, 11, 12)[step])

    assert assert_as_stock(training(7, loss), with_lora(tiny(), lora_dropout=0.2))["replayed"] >= 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    model = tiny(attention_dropout=0.2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_as_stock(training(6), model)["replayed"] >= 8


def test_a_recomputation_that_cannot_replay_still_saves_what_its_first_pass_did():
    def script(model):
        yield from training(5)(model)
        loss = loss_of(model, 9)
        with FlopCounterMode(display=False):
            loss.backward()
        yield from update(model)

    model = tiny()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert assert_as_stock(script, model)["its activations had left the pool before its backward pass"] == 2


def test_the_cache_is_filled_and_all_that_the_script_holds_stays_its_own():
    def script(model):
        hidden = []
        model.model.layers[0].register_forward_hook(lambda module, args, result: hidden.append(result))
        for step in range(5):
            output = model(ids := tokens(seed=step), labels=ids, use_cache=True)
            output.loss.backward()
            filled = next(x for x in output.values() if hasattr(x, "layers"))
            yield from (x for layer in filled.layers for x in (layer.keys, layer.values))
            yield from update(model)
        yield from hidden

    assert assert_as_stock(script)["replayed"] >= 4


def test_a_graph_that_calls_a_hooked_child_is_never_replayed():
    def script(model):
        seen = []
        for layer in model.model.layers:
            layer.mlp.up_proj.register_forward_hook(lambda _, args, out: seen.append(out) or out * len(seen))
        yield from training(6)(model)
        yield from seen

    (reason,) = assert_as_stock(script)
    assert "calls a child as it is" in reason and flag_gems.stats()["gated"].triton >= 2 * 4


def test_evaluation_between_a_forward_and_its_backward_pass():
    def script(model):
        for step in range(6):
            loss = loss_of(model.train(), step)
            with torch.inference_mode():
                yield model.eval()(tokens(seed=20 + step), use_cache=False).logits
            loss.backward()
            yield from update(model)

    assert assert_as_stock(script)["replayed"] >= 12


def two_forward_passes(model, step):
    return loss_of(model, step) - loss_of(model, 20 + step) / 2


def test_a_second_forward_pass_runs_eagerly():
    counts = assert_as_stock(training(loss_of=two_forward_passes))
    assert counts["replayed"] >= 6 and counts["its last forward pass awaits its backward pass"] >= 6


def test_a_forward_pass_that_never_gets_a_backward_pass_stops_holding_up_the_others():
    def script(model):
        yield from training(4)(model)
        kept = loss_of(model, 30)
        yield from training(10)(model)
        flag_gems.reset_stats()
        yield from training(1)(model)
        yield kept

    assert assert_as_stock(script, tiny(layers=1)) == {"replayed": 1}


def twice(loss, model):
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def with_a_penalty(loss, model):
    (gradient,) = torch.autograd.grad(loss, model.gate.weight, create_graph=True)
    (loss + gradient.square().sum()).backward()


def batched(loss, model):
    scales = torch.tensor([1.0, 2.0], device=DEVICE)
    model.up.weight.grad = torch.autograd.grad(loss, model.up.weight, scales, is_grads_batched=True)[0].sum(0)


@pytest.mark.parametrize(
    ("backward", "reason"), [(twice, "left the pool"), (with_a_penalty, "create_graph"), (batched, "batched")]
)
def test_a_backward_pass_that_cannot_replay_recomputes_with_the_same_draws(backward, reason):
    def script(model):
        for step in range(6):
            x = torch.randn(2, 5, 16).to(DEVICE).requires_grad_()
            hidden = x * 2
            hidden += model(hidden + 0)
            loss = hidden.square().mean()
            backward(loss, model) if step > 3 else loss.backward()
            yield x.grad
            yield from update(model)

    counts = assert_as_stock(script, Mixer(nn.Dropout(0.3)).to(DEVICE))
    assert counts["replayed"] >= 3 and any(reason in outcome for outcome in counts)


def test_a_weight_changed_before_the_backward_pass_raises_as_on_stock():
    model = tiny()
    with replaying():
        list(training(4)(model))
        loss = loss_of(model, 0)
        with torch.no_grad():
            model.model.layers[0].mlp.down_proj.weight.mul_(2)
        with pytest.raises(RuntimeError, match="changed after its layer's forward pass"):
            loss.backward()


def replacing_a_weight(model):
    yield from training(4)(model)
    weight = model.model.layers[1].mlp.down_proj.weight
    yield (old := weight.data)
    weight.data = old * 2
    yield from training(4)(model)
    model.load_state_dict({name: x / 2 for name, x in model.state_dict().items()})
    flag_gems.reset_stats()
    yield from training(1)(model)


def test_weights_that_are_replaced_or_loaded():
    assert assert_as_stock(replacing_a_weight) == {"replayed": 2}


def test_qlora_at_changing_lengths_and_with_new_scales(tmp_path):
    def script(model):
        yield from training(6, with_changing_lengths)(model)
        assert not state.is_on or outcomes()["replayed"] >= 4
        scales = model.get_submodule("base_model.model.model.layers.1.mlp.up_proj").weight.quant_state.state2
        yield (old := scales.absmax)
        scales.absmax = old * 2
        yield from training(1, with_changing_lengths)(model)

    assert_as_stock(script, qlora(4, torch.float32, tmp_path), (*OPS, "gemm"))


def test_qlora_in_int8_runs_eagerly(tmp_path):
    with replaying():
        list(training(4)(qlora(8, torch.float32, tmp_path)))
    assert set(outcomes()) == {"bitsandbytes' INT8 layers read their outliers on the host"}


def test_adapters_that_are_switched_and_disabled():
    def script(model):
        for name in ("default", "other", "default"):
            model.set_adapter(name)
            yield from training(4 if name == "default" else 3)(model)
            with model.disable_adapter(), torch.no_grad():
                yield model(tokens(), use_cache=False).logits

    model = with_lora(tiny(layers=1))
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    assert assert_as_stock(script, model.to(DEVICE))["replayed"] >= 6


def test_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        counts = assert_as_stock(lambda model: training()(nn.parallel.DistributedDataParallel(model)))
    finally:
        dist.destroy_process_group()
    assert counts["replayed"] >= 4


@pytest.mark.parametrize(
    ("setting", "value", "reason"), [("device_seconds", 2.0, pace.DEVICE_BOUND), ("free", 0.1, state.NO_ROOM)]
)
def test_it_starts_only_where_the_host_bounds_the_step_and_memory_is_free(
    recorder, monkeypatch, setting, value, reason
):
    monkeypatch.setattr(recorder, setting, value)
    counts = assert_as_stock(training(6))
    assert counts[reason] and not counts["replayed"]
    flag_gems.report(text := io.StringIO())
    assert reason in " ".join(text.getvalue().split())


def test_offloaded_activations_run_eagerly():
    def script(model):
        with torch.autograd.graph.save_on_cpu():
            yield from training(4)(model)

    assert assert_as_stock(script).keys() == {"its activations go through the script's saved-tensor hooks"}


@pytest.mark.parametrize("end", ["disable", "deletion"])
def test_the_pool_is_given_back(end):
    model = tiny()
    flag_gems.only_enable(include=OPS, replay=True)
    for step in range(4):
        loss_of(model, step).backward()
    pools = list(map(weakref.ref, state._pools.values()))
    if end == "disable":
        flag_gems.disable()
    else:
        del model
        gc.collect()
    assert pools and not any(each() for each in pools)


def test_a_first_replay_that_differs_is_dropped_with_a_warning(monkeypatch):
    monkeypatch.setattr(
        padding.Padding, "fill", lambda self, buffers, *rest, **_: [x.zero_() for x in buffers]
    )
    model = tiny()
    wanted = list(training()(copy.deepcopy(model)))
    with replaying(), pytest.warns(UserWarning, match="its first replay is not its eager call"):
        got = list(training()(model))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)
    assert not outcomes()["replayed"]


def stale_inputs(monkeypatch):
    fill, filled = padding.Padding.fill, set()

    def only_once(self, buffers, *rest, **options):
        if id(buffers) not in filled:
            fill(self, buffers, *rest, **options)
        filled.add(id(buffers))

    monkeypatch.setattr(padding.Padding, "fill", only_once)
    return training(6)


def aliased_results(monkeypatch):
    def views(self, buffers, dims, groups=()):
        pairs = zip(buffers, dims, strict=True)
        return [x.detach() if dim is None else x.narrow(dim, 0, self.length).detach() for x, dim in pairs]

    monkeypatch.setattr(padding.Padding, "copies", views)
    return training(6)


def unguarded_addresses(monkeypatch):
    monkeypatch.setattr(layer_call.LayerCall, "addresses", lambda self: ())
    return replacing_a_weight


def overwritten_activations(monkeypatch):
    monkeypatch.setattr(pool.Pool, "overwritten_by", lambda self, graph: [])
    return training(loss_of=two_forward_passes)


@pytest.mark.skipif(not INTERPRETED, reason="tests the tape")
@pytest.mark.filterwarnings("ignore:flag_gems turns off")
@pytest.mark.parametrize(
    "plant", [stale_inputs, aliased_results, unguarded_addresses, overwritten_activations]
)
def test_the_tape_shows_a_planted_fault(plant, monkeypatch):
    with pytest.raises(AssertionError):
        assert_as_stock(plant(monkeypatch))
    assert outcomes()["replayed"]
