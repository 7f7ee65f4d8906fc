"""What a packed step computes, saves, plans and replays, by count."""

import collections

import pytest
import torch

import flag_gems
from flag_gems.fusion.replay import layers, state
from flag_gems.runtime import engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from tests.harness import DEVICE, counting_multiply_adds, interpreter_only, running_as
from tests.models import tiny, tokens
from tests.replay import scripts as replay
from tests.replay.conftest import recorder  # noqa: F401
from tests.unpadding.scripts import OPS, SKIPPED, assert_as_stock, batch, outcomes, training


def work_of(model, inputs):
    """The multiply-adds of PyTorch's matmuls and of our kernels, and the bytes of activations saved."""
    weights, saved = {x.untyped_storage().data_ptr() for x in model.parameters()}, {}

    def note(x):
        storage = getattr(getattr(x, "rows", None), "packed", x)
        if type(storage) is torch.Tensor and storage.untyped_storage().data_ptr() not in weights:
            saved[storage.untyped_storage().data_ptr()] = storage.untyped_storage().nbytes()
        return x

    with torch.profiler.profile(with_flops=True) as profile, counting_multiply_adds() as ours:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = model(**inputs).loss
        loss.backward()
    matmuls = (x.flops for x in profile.events() if x.name.removesuffix("_").endswith("mm"))
    return sum(matmuls) // 2 + sum(ours), sum(saved.values())


@interpreter_only
def test_a_batch_that_is_half_padding_takes_under_six_tenths_of_the_work():
    model = tiny(layers=1, hidden_size=128, intermediate_size=256, num_attention_heads=1)
    half, full = (batch(width=64, lengths=x) for x in [(48, 16), (64, 64)])
    with running_as(ops=OPS, strict=False, owned=32, walked=32):
        for inputs in (full, half):
            model(**inputs)
        work, whole = work_of(model, half), work_of(model, full)
    assert outcomes()[SKIPPED] == 2 and 2 * half["attention_mask"].sum() == full["attention_mask"].sum()
    assert 0.4 < work[0] / whole[0] < 0.6 and 0.4 < work[1] / whole[1] < 0.6


@interpreter_only
@pytest.mark.parametrize("layout", ["padded", "documents"])
def test_tiles_are_listed_once_a_step_for_all_layers(layout, monkeypatch):
    ran, bind = collections.Counter(), InterpreterExecutor._bind

    def counting(executor, launch):
        action = bind(executor, launch)
        return lambda slots: (ran.update([launch.kernel.fn.__name__]), action(slots))

    def batch_of(step):
        ids, positions = tokens(1, 48, step), torch.arange(48, device=DEVICE)[None] % (9 + 8 * step)
        documents = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
        return batch(step, lengths=(24, 7 + step, 11)) if layout == "padded" else documents

    def script(model):
        for step in range(2):
            ran.clear()
            yield from training(lambda _, step=step: batch_of(step), 1)(model)

    monkeypatch.setattr(InterpreterExecutor, "_bind", counting)
    with running_as(ops=OPS, owned=32, walked=32):
        assert_as_stock(script, tiny(), unpad=True)
    # One list is by queries and one by keys.
    assert (ran["attention"], ran["attention_grad_kv"], ran["list_tiles"]) == (2, 2, 2)


def test_ever_changing_widths_replay_and_soon_plan_and_capture_nothing_new(recorder, monkeypatch):  # noqa: F811
    made = collections.Counter()
    for owner, name in [
        (engine, "make_plan"),
        (layers.LayerReplay, "_record"),
        (flag_gems.fusion.captures.Captures, "_capture"),
    ]:
        stock = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, name=name, stock=stock: made.update([name]) or stock(*args)
        )

    def batch_of(step):
        if step == 4:
            made.clear()
            state.outcomes.clear()
        return batch(step, width=23 + step, lengths=(23 + step, 3 + step % 4, 5))

    found = assert_as_stock(training(batch_of, 6), replay=True)
    assert found[SKIPPED] == 6 and not made and replay.outcomes() == {"replayed": 2}


def test_dropout_at_a_fixed_width_replays_with_stocks_draws(recorder):  # noqa: F811
    def batch_of(step):
        return batch(step, lengths=(14 - step, 3 + step, 9))

    model = replay.with_lora(tiny(layers=1), lora_dropout=0.3)
    found = assert_as_stock(training(batch_of, 7), model, (*OPS, "gemm"), replay=True)
    assert found[SKIPPED] == 7 and replay.outcomes()["replayed"] >= 3
