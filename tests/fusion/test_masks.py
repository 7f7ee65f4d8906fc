"""Padded and packed batches reach attention as a rule, and their mask is not built."""

import contextlib
from unittest import mock

import pytest
import torch

import flag_gems
from flag_gems.fusion.transformers import masks
from flag_gems.runtime import stats
from tests.harness import DEVICE, Tensors, running_as, with_gradients
from tests.models import assert_as_accurate_as_stock, step, tiny, tokens

LENGTH = 40
PLACES = torch.arange(LENGTH, device=DEVICE)
BATCHES = {
    "right": {"attention_mask": torch.stack([PLACES < 39, PLACES < 11]).long()},
    "left and between": {"attention_mask": torch.stack([PLACES >= 19, PLACES // 10 != 1]).long()},
    "packed": {"position_ids": torch.stack([PLACES % 17, PLACES])},
}
IDS = tokens(length=LENGTH)


@contextlib.contextmanager
def no_square_built():
    """But for a moment in a graph's first call, which runs the layer's own code too."""

    def square(*args, build=masks.MaskRule.dense):
        assert not stats.is_counting
        return build(*args)

    with (
        mock.patch.object(masks, "_lazy", side_effect=masks._lazy) as lazy,
        mock.patch.object(masks.MaskRule, "dense", square),
    ):
        yield
    assert lazy.called


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 9})], ids=["llama", "window"]
)
def test_training_is_stocks_with_no_square_and_no_copy_of_the_heads(family, settings, batch):
    model = tiny(family, **settings)
    with no_square_built(), running_as(ops=["attention"]) as ran:
        model(IDS, labels=IDS, use_cache=False, **BATCHES[batch]).loss.backward()
    launches = [x.arguments for x in ran.launches if "segments_q" in x.arguments]
    assert len(launches) == 6
    assert all(
        x["mask"] is None and x["segments_q"] and x["window_CAUSAL"] and x["group"] > 1 for x in launches
    )
    assert_as_accurate_as_stock(model, IDS, use_cache=False, **BATCHES[batch])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_by_the_same_rule(reentrant):
    model = tiny()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with no_square_built():
        assert_as_accurate_as_stock(model, IDS, use_cache=False, **BATCHES["packed"])
    assert flag_gems.stats()["programmable_attention"].triton == 4


def masks_of(model, batch, scope):
    """What the layers are handed, seen from a class's method, where nothing tells us that it is watched."""
    kind, seen = type(model.model.layers[0].self_attn), []

    def forward(*args, attention_mask, **kwargs):
        seen.append(attention_mask)
        return original(*args, attention_mask=attention_mask, **kwargs)

    original = kind.forward
    with mock.patch.object(kind, "forward", forward), scope, torch.no_grad():
        model(IDS, use_cache=False, **BATCHES[batch])
    return seen[0]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_whoever_reads_the_mask_finds_transformers_own(implementation, batch):
    model = tiny("mistral", layers=1, sliding_window=9)
    model.set_attn_implementation(implementation)
    lazy, stock = (
        masks_of(model, batch, x) for x in (running_as(ops=["attention"]), contextlib.nullcontext())
    )
    assert type(lazy) is masks.LazyMask and lazy.dtype == stock.dtype and torch.equal(lazy, stock)


def test_a_hook_gets_an_ordinary_mask_and_its_edit_counts():
    def hide_the_second_key(layer, args, kwargs):
        assert type(kwargs["attention_mask"]) is torch.Tensor
        kwargs["attention_mask"][..., 1] = False

    model = tiny()
    model.model.layers[1].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    with torch.no_grad():
        wanted = model(IDS, **BATCHES["right"]).logits
        with running_as(ops=["attention"]):
            torch.testing.assert_close(model(IDS, **BATCHES["right"]).logits, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_attention_written_out_is_stocks(family, batch):
    model = tiny(family, sliding_window=9)
    model.set_attn_implementation("eager")
    wanted = step(model, IDS, use_cache=False, **BATCHES[batch])  # In fp64, its rows of padding are NaN.
    with running_as(ops=["attention"]):
        got = step(model, IDS, use_cache=False, **BATCHES[batch])
    torch.testing.assert_close(got, wanted, rtol=2e-4, atol=2e-5)
    assert flag_gems.stats()["programmable_attention_backward"].triton == 2


def test_a_padded_prompt_generates_stocks_tokens():
    model = tiny().eval()
    options = {"max_new_tokens": 3, "do_sample": False, **BATCHES["left and between"]}
    wanted = model.generate(IDS, **options)
    with running_as(ops=["attention"], strict=False):
        assert torch.equal(model.generate(IDS, **options), wanted)
    assert flag_gems.stats()["programmable_attention"].triton == 2


class WrittenOut(torch.nn.Module):
    def forward(self, x, mask):
        return (x @ x.transpose(-1, -2) * 0.05 + mask).softmax(-1).to(x.dtype) @ x


@pytest.mark.parametrize(
    ("width", "mask", "is_fused"),
    [
        (16, torch.tensor([0.0, -1, 0, -1e4, -1e4]), True),
        (16, torch.tensor(2.0), True),
        (16, torch.eye(5, dtype=torch.float16), False),
        (300, torch.eye(5), False),
    ],
    ids=["one dimension", "none", "narrower dtype", "wide heads"],
)
def test_attention_that_the_kernels_decline_runs_as_written(width, mask, is_fused):
    layer, x, mask = WrittenOut(), Tensors()(2, 2, 5, width, grad=True), mask.to(DEVICE)
    wanted = with_gradients(layer, x, mask)
    with running_as(ops=["attention"], strict=False):
        torch.testing.assert_close(with_gradients(layer, x, mask), wanted, rtol=1e-4, atol=1e-5)
    counts = flag_gems.stats()["programmable_attention"]
    assert (counts.triton, counts.native) == (is_fused, not is_fused)
