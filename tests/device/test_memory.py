"""Running out of memory, other allocators, growth over a run, and tensors past 2^31 elements."""

import contextlib
import copy
import gc
import random

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flag_gems
from tests.device.scenario import (
    FUSED,
    LENGTH,
    assert_as_accurate,
    assert_ran,
    assert_within,
    batch,
    decoder,
    never_tiny,
    normal,
    result_and_gradients,
    size,
    step,
    train,
    with_lora,
)
from tests.harness import DEVICE

MIB = 2**20


def with_peak(call):
    """Its result, and the most bytes that it held."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - held


@contextlib.contextmanager
def allocator_limited_to(count):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(count / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@never_tiny
def test_running_out_of_memory_anywhere_leaves_nothing_behind():
    model, inputs, errors = decoder(), batch(), 0
    with flag_gems.use_gems():
        before = step(model, inputs)
        needed = with_peak(lambda: step(model, inputs))[1]
        gc.collect()
        held = torch.cuda.memory_allocated()
        for twentieths in range(1, 20):
            try:
                with allocator_limited_to(held + needed * twentieths / 20):
                    step(model, inputs)
            except torch.OutOfMemoryError:
                errors += 1
            model.zero_grad()
            assert torch.is_grad_enabled() and not torch.is_autocast_enabled(DEVICE)
        gc.collect()
        assert errors >= 10 and torch.cuda.memory_allocated() <= held + 4 * MIB
        flag_gems.reset_stats()
        assert_within(2e-3, step(model, inputs), before)
    assert_ran(*FUSED)


@never_tiny
def test_changing_shapes_grow_neither_the_devices_memory_nor_the_hosts():
    model, sizes = decoder(layers=1), random.Random(0)
    batches = [batch(seed, sizes.randint(2, 4), sizes.randint(LENGTH // 8, LENGTH)) for seed in range(300)]
    twin = copy.deepcopy(model)
    stock = train(twin, torch.optim.AdamW(twin.parameters(), 1e-5), batches[:20])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with flag_gems.use_gems():
        ours = train(model, optimizer, batches[:100])
        device, host = torch.cuda.memory_allocated(), psutil.Process().memory_info().rss
        train(model, optimizer, batches[100:])
    assert torch.cuda.memory_allocated() <= device + 32 * MIB
    assert psutil.Process().memory_info().rss <= host + 400 * MIB
    assert_within(3e-3, ours[:20], stock)
    assert_ran(*FUSED, "adam_step")


@pytest.fixture
def expandable_segments():
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    yield
    torch.cuda.memory._set_allocator_settings("expandable_segments:False")


@never_tiny
def test_no_kernel_reads_an_unmapped_page(expandable_segments):
    model = with_lora(decoder(layers=1))
    for length in (1100, 777, 1300, 1100):
        inputs = batch(length, length=length)
        stock = step(model, inputs, torch.bfloat16)
        with flag_gems.use_gems():
            torch.cuda.empty_cache()
            assert_within(0.05, step(model, inputs, torch.bfloat16), stock)
    assert_ran(*FUSED)


@never_tiny
@pytest.mark.parametrize("offloads", [False, True])
def test_the_first_step_peaks_no_higher_than_stocks(offloads):
    model, inputs = decoder(), batch()
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if offloads else contextlib.nullcontext():
        stock, stock_peak = with_peak(lambda: step(model, inputs))
        with flag_gems.use_gems():
            ours, peak = with_peak(lambda: step(model, inputs))
    assert peak <= 1.05 * stock_peak
    assert_within(0.05, ours, stock)
    assert_ran(*FUSED)


def ends(x):
    return torch.cat([x[:64], x[-128:]]).detach()


@pytest.mark.slow
def test_tensors_past_32_bit_offsets():
    """It takes 45 GiB, so it runs alone."""
    width = size(4096, 64)
    x, weight = normal(size(2**31 // width + 64, 256), width), normal(width)

    def check(function, reference, inputs, upstream):
        ours = {name: ends(y) for name, y in result_and_gradients(function, inputs, upstream).items()}
        few = list(map(ends, inputs)), ends(upstream)
        assert_as_accurate(ours, *(result_and_gradients(reference, *few, y) for y in (None, torch.float64)))

    check(
        lambda x: flag_gems.rms_norm(x, (width,), weight),
        lambda x: F.rms_norm(x, (width,), weight.to(x.dtype), 1e-5),
        [x],
        x,
    )
    check(flag_gems.silu_and_mul, lambda gate, up: F.silu(gate) * up, [x, x], x)
    logits = x.view(-1, size(2**17, 64))
    target = torch.randint(logits.shape[1], logits.shape[:1], device=DEVICE)
    check(
        lambda logits: flag_gems.cross_entropy_loss(logits, target, reduction="none"),
        lambda logits: F.cross_entropy(logits, ends(target), reduction="none"),
        [logits],
        torch.ones(len(logits), device=DEVICE),
    )
    narrow = normal(width, 32)
    assert_within(5e-3, ends(flag_gems.mm(x, narrow)), ends(x) @ narrow)
    assert_within(5e-3, ends(flag_gems.mm(x[:, :32], narrow.T)), ends(x)[:, :32] @ narrow.T)
    q = x.view(-1, 64, *size((32, 128), (2, 32))).transpose(1, 2)
    ours = flag_gems.scaled_dot_product_attention(q, q, q, is_causal=True)[-2:]
    assert_within(1e-2, ours, F.scaled_dot_product_attention(*[q[-2:].clone()] * 3, is_causal=True))

    large, small = nn.Parameter(x), nn.Parameter(ends(x))
    large.grad = ours = torch.randn_like(x)
    small.grad = ends(large.grad)
    torch.optim.AdamW([small], 0.5, foreach=True).step()
    with flag_gems.use_gems():
        torch.optim.AdamW([large], 0.5, foreach=True).step()
    assert_within(3e-3, ends(large), small)
    assert_ran("rms_norm", "gated", "cross_entropy", "mm", "attention", "adam_step")
