"""Replay at real sizes, and what only real CUDA graphs can show. tests/replay runs on a device too."""

import copy
import gc
import threading

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.fusion.replay import state
from flag_gems.fusion.replay.recorder import CudaRecorder
from flag_gems.runtime import policy
from tests.device.scenario import (
    FUSED,
    assert_ran,
    assert_within,
    batch,
    decoder,
    never_tiny,
    poison_free_memory,
    step,
    train,
    with_lora,
)
from tests.device.test_jobs import one_rank  # noqa: F401
from tests.harness import DEVICE
from tests.replay.conftest import recorder  # noqa: F401
from tests.replay.scripts import outcomes, replaying

pytestmark = never_tiny
BF16 = torch.bfloat16


def assert_steps_as_eager(model, batches, cast=None, least=None, limit=0.02):
    def steps():
        torch.manual_seed(3)
        return [step(model, inputs, cast) for inputs in batches], torch.rand(4, device=DEVICE)

    with flag_gems.use_gems(replay=False):
        wanted, next_draw = steps()
    with flag_gems.use_gems():
        got, our_next_draw = steps()
    assert torch.equal(our_next_draw, next_draw) and not flag_gems.runtime.stats.turned_off
    for ours, eager in zip(got, wanted, strict=True):
        assert_within(limit, ours, eager)
    assert outcomes()["replayed"] >= (least or 2 * (len(batches) - 3)), outcomes()


@pytest.mark.parametrize("layout", ["dense", "right", "left", "packed"])
def test_lora_at_changing_lengths(layout):
    batches = [batch(length, 2, length, layout) for length in (500, 490, 511, 455, 300, 505, 290, 470)]
    assert_steps_as_eager(with_lora(decoder()), batches, BF16)
    assert_ran(*FUSED)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout(checkpointed):
    model = with_lora(decoder(attention_dropout=0.1), dropout=0.1)
    if checkpointed:
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable()
    assert_steps_as_eager(model, [batch(seed, 2, 512, "dense") for seed in range(7)], BF16)


def test_experts():
    model = decoder("qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=768)
    assert_steps_as_eager(model, [batch(seed, layout="dense") for seed in range(6)])
    assert_ran("experts")


def test_ddp_over_nccl(one_rank):  # noqa: F811
    model = nn.parallel.DistributedDataParallel(decoder(dtype=torch.float32))
    assert_steps_as_eager(model, [batch(seed, 2, 512) for seed in range(6)], BF16)


def test_steps_that_move_between_streams():
    model, inputs = decoder(), batch(0, 2, 512)
    with flag_gems.use_gems(replay=True):
        for _ in range(4):
            wanted = step(model, inputs)
        for _ in range(4):
            torch.cuda.synchronize()
            poison_free_memory()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(20_000_000)
                assert_within(2e-3, step(model, inputs), wanted)
    assert outcomes()["replayed"] >= 2 * 5


def test_another_thread_pins_and_copies_memory_while_layers_are_recorded():
    done, errors = threading.Event(), []

    def load():
        try:
            for size in range(2**12, 2**62, 2**12):
                assert torch.ones(size).pin_memory().to(DEVICE, non_blocking=True)[-1].item() == 1
                if done.wait(0.002):
                    return
        except Exception as error:
            errors.append(error)

    (loader := threading.Thread(target=load)).start()
    try:
        assert_steps_as_eager(decoder(), [batch(seed, 2, 512) for seed in range(6)])
    finally:
        done.set()
        loader.join()
    assert not errors


def test_a_failed_capture_leaves_the_generator_the_allocator_and_the_stream_usable():
    graphs, x = CudaRecorder(torch.device(DEVICE, 0)), torch.ones(8, device=DEVICE)
    torch.manual_seed(0)
    wanted = torch.rand(8, device=DEVICE)
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="captur"):
        graphs.record(lambda: torch.rand_like(x).sum().item())
    assert torch.equal(torch.rand(8, device=DEVICE), wanted)
    replay, doubled = graphs.record(lambda: x * 2)
    replay()
    assert doubled.tolist() == [2] * 8
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device=DEVICE)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def reserved_after(model, batches, replay):
    gc.collect()
    torch.cuda.empty_cache()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad])
    with flag_gems.use_gems(replay=replay):
        train(model, optimizer, batches, BF16)
        return torch.cuda.memory_reserved()


def test_the_pool_takes_about_what_eager_steps_do_and_is_given_back(record_property):
    model = with_lora(decoder(layers=8))
    batches = [batch(length, 2, length, "dense") for length in (1000, 990, 1010, 1020, 700, 500, 980, 690)]
    eager = reserved_after(model, batches, False)
    torch.cuda.empty_cache()
    idle = torch.cuda.memory_reserved()
    replayed = reserved_after(model, batches, True)
    record_property("reserved memory over eager's", replayed / eager)
    assert replayed <= 1.25 * eager and outcomes()["replayed"] >= 8 * 4
    assert torch.cuda.memory_reserved() <= idle + 2**27


def test_running_out_of_memory_frees_the_pool_and_training_goes_on():
    model, inputs = decoder(), batch(0, 2, 512)
    with replaying((*FUSED, "attention")):  # Ours repeats its bits, and PyTorch's does not.
        for _ in range(5):
            wanted = step(model, inputs)
        assert state.has_pools()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**40, device=DEVICE)
        assert not state.has_pools()
        assert_within(2e-3, step(model, inputs), wanted)
    assert outcomes()[state.EXHAUSTED]


def test_the_scripts_own_graph_is_left_alone():
    model, inputs = decoder().eval(), batch(0, 2, 512)
    del inputs["labels"]
    with replaying(), torch.no_grad():
        for _ in range(4):
            wanted = model(**inputs).logits
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(**inputs).logits
        graph.replay()
    assert_within(0.02, logits, wanted)
    assert outcomes()["replayed"] and outcomes()["the script is recording a graph of its own"]


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize("lora", [False, True])
def test_greedy_tokens_are_stocks_in_fp32(family, lora, monkeypatch):
    monkeypatch.setattr(
        policy, "SECONDS_SAVED_BEFORE_FUSING", 20
    )  # The tests' recorder gives each step a second.
    model = decoder(
        family, torch.float32, use_cache=True, **{"sliding_window": 64} if family == "mistral" else {}
    )
    model = (with_lora(model) if lora else model).eval()
    prompt = batch(0, 4, 100, "left")
    del prompt["labels"]
    lengths = {"min_new_tokens": 200, "max_new_tokens": 200}
    wanted = copy.deepcopy(model).generate(**prompt, **lengths)
    with flag_gems.use_gems(replay=True):
        assert torch.equal(model.generate(**prompt, **lengths), wanted)
    assert outcomes("generate")["replayed"] >= 180 and not flag_gems.runtime.stats.turned_off
    assert_ran("rms_norm", "rope", "gated", "attention")
