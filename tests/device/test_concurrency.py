"""Streams, a script's own CUDA graphs, threads, forked workers and races."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flag_gems
from tests.device.scenario import (
    BATCH,
    FUSED,
    GROUPS,
    HAS_DEVICE,
    HEADS,
    HIDDEN,
    INNER,
    LENGTH,
    assert_as_accurate,
    assert_ran,
    assert_within,
    autocast,
    batch,
    decoder,
    in_fp32,
    never_tiny,
    normal,
    poison_free_memory,
    result_and_gradients,
    size,
    step,
    train,
    with_lora,
)
from tests.fusion.handwritten import Block
from tests.harness import DEVICE
from tests.replay.conftest import recorder  # noqa: F401


@never_tiny
@pytest.mark.parametrize("default_is_busy", [False, True])
def test_every_launch_is_on_the_current_stream(default_is_busy):
    """The inputs arrive late on a side stream, so a launch on any other would read them too early."""
    model, inputs = decoder(), batch()
    late = {name: torch.ones_like(x) for name, x in inputs.items()}
    parameter = nn.Parameter(torch.ones(2**22, device=DEVICE))
    parameter.grad = torch.zeros_like(parameter)
    with flag_gems.use_gems():
        wanted = step(model, inputs)
        torch.optim.AdamW([parameter], 0.0).step()  # Compiling would outlast the delay.
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000 * default_is_busy)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            parameter.grad.fill_(1)
            torch.optim.AdamW([parameter], 0.5, weight_decay=0).step()
            for name, x in inputs.items():
                late[name].copy_(x)
            assert_within(2e-3, step(model, late), wanted)
            assert_within(1e-5, parameter, torch.full_like(parameter, 0.5))
    assert_ran(*FUSED, "adam_step")


@never_tiny
@pytest.mark.parametrize("lora", [False, True])
def test_a_whole_step_in_the_scripts_own_graph(lora):
    batches = [batch(seed, ignored=x) for seed, x in enumerate((0.6, 0.1, 0.9, 0.0))]

    def replayed():
        model = with_lora(decoder(layers=1)) if lora else decoder(layers=1)
        trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), 1e-6, capturable=True)
        static = {name: x.clone() for name, x in batches[0].items()}

        def one_step():
            optimizer.zero_grad()
            with autocast(torch.bfloat16 if lora else None, cache_enabled=False):
                loss = model(**static).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                one_step()
        flag_gems.reset_stats()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = one_step()
        losses, gradients = {}, {}
        for turn, inputs in enumerate(batches[1:]):
            poison_free_memory()
            for name, x in inputs.items():
                static[name].copy_(x)
            graph.replay()
            losses[turn] = loss.clone()
            gradients |= {(name, turn): x.grad.clone() for name, x in trained.items()}
        return losses, gradients

    stock_losses, stock_gradients = replayed()
    with flag_gems.use_gems():
        losses, gradients = replayed()
    assert_within(2e-3, losses, stock_losses)
    assert_within(0.06, gradients, stock_gradients)
    assert_ran(*FUSED, "fused_adamw_")


@never_tiny
def test_a_layer_that_the_script_made_a_graphed_callable():
    block = Block("nanoGPT", HIDDEN, INNER, HEADS, GROUPS).to(DEVICE, torch.bfloat16)
    angles = normal(LENGTH, HIDDEN // HEADS // 2, dtype=torch.float32)
    inputs = [normal(BATCH, LENGTH, HIDDEN) for _ in range(3)]

    def results(block, x):
        x = x.detach().requires_grad_()
        y = block(x, angles)
        return dict(enumerate(map(torch.clone, (y, *torch.autograd.grad(y, [x, *block.parameters()], x)))))

    # No graph of an eager call may be alive: it would tie the parameters to the default stream.
    twin, wide = copy.deepcopy(block), in_fp32(block)
    with flag_gems.use_gems():
        graphed = torch.cuda.make_graphed_callables(block, (inputs[0].clone().requires_grad_(), angles))
        ours = [results(graphed, x) for x in inputs]
    for got, x in zip(ours, inputs, strict=True):
        assert_as_accurate(got, results(twin, x), results(wide, x.float()))
    assert_ran("rms_norm", "gated")


@never_tiny
def test_threads_capture_compile_and_launch_at_once():
    models = [decoder(layers=1) for _ in range(4)]
    batches = [batch(seed, 2, LENGTH - 3 * seed) for seed in range(4)]

    def steps(model, inputs, stream):
        with torch.cuda.stream(stream):
            for _ in range(8):
                results = step(model, inputs)
        torch.cuda.synchronize()
        return results

    stock = list(map(step, models, batches))
    torch.cuda.synchronize()
    with flag_gems.use_gems(), ThreadPoolExecutor(4) as pool:
        ours = list(pool.map(steps, models, batches, [None, torch.cuda.Stream(), None, torch.cuda.Stream()]))
    for got, wanted in zip(ours, stock, strict=True):
        assert_within(0.05, got, wanted)
    assert_ran(*FUSED)


@pytest.mark.parametrize("op", ["mm", "attention", "rms_norm"])
def test_a_warm_kernel_is_a_new_threads_first_cuda_call(op):
    width = size(1024, 64)
    x, weight = normal(width, width), normal(width, width)
    call = {
        "mm": lambda x: flag_gems.mm(x, weight),
        "attention": lambda x: flag_gems.scaled_dot_product_attention(*[x.view(1, -1, width, 64)] * 3),
        "rms_norm": lambda x: flag_gems.rms_norm(x, (width,), weight[0]),
    }[op]
    wanted, elsewhere = call(x), x.clone()
    call(x)  # Leaves the allocator a block, so that allocating makes no CUDA call either.
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call, elsewhere).result(), wanted)
    assert_ran(op)


@never_tiny
def test_a_step_waits_for_the_device_only_to_count_its_labels(recorder):  # noqa: F811
    model, inputs = decoder(layers=1), batch()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def waits():
        train(model, optimizer, [inputs] * 12)  # A graph's first call and first replay are compared.
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train(model, optimizer, [inputs])
                torch.ones((), device=DEVICE).item()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [(x.filename, x.lineno) for x in seen if "called a synchronizing" in str(x.message)]

    stock = waits()
    with flag_gems.use_gems():
        ours = waits()
    assert stock and len(ours) <= len(stock) + 1, (ours, stock)
    assert_ran(*FUSED)


class RowsMadeWithTorch(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (F.rms_norm(torch.ones(64, 64), (64,)) @ torch.ones(64, 8)).softmax(-1).sum() + index


def test_forked_loaders_run_beside_the_steps():
    model, inputs = decoder(layers=1), batch()
    options = {"num_workers": 2, "pin_memory": HAS_DEVICE, "timeout": 120, "multiprocessing_context": "fork"}
    stock, rows = step(model, inputs), []
    with flag_gems.use_gems():
        step(model, inputs)
        for x in torch.utils.data.DataLoader(RowsMadeWithTorch(), 4, **options):
            rows.append(x.to(DEVICE, non_blocking=True))
            assert_within(0.05, step(model, inputs), stock)
    assert_within(1e-4, torch.cat(rows), 64.0 + torch.arange(8, device=DEVICE))
    assert_ran(*FUSED)


@pytest.fixture(params=[False, True], ids=["default", "deterministic"])
def algorithms(request, monkeypatch):
    """The deterministic ones also fill every `torch.empty` with NaN."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_step_repeats_bit_for_bit(algorithms):
    model, inputs = decoder(), batch(layout="packed")
    stock = step(model, inputs)
    with flag_gems.use_gems():
        step(model, inputs)  # A layer's first call also checks its graph.
        first = step(model, inputs)
        for turn in range(size(40, 1)):
            if turn % 8 == 0:
                poison_free_memory()
            assert_within(0, step(model, inputs), first)
    assert_within(0.05, first, stock)
    assert_ran(*FUSED, "attention_backward")


def test_tensor_maps_of_one_address_are_told_apart():
    """By shape, strides, offset and dtype. Each view has NaN all round it."""
    n = size(512, 128)
    memory = torch.empty(8 * n * n, dtype=torch.int16, device=DEVICE)

    def view(offset, shape, strides, dtype=torch.bfloat16):
        return memory.view(dtype).as_strided(shape, strides, offset).normal_()

    layouts = [(0, n, n, n), (0, n, n, n + 8), (0, n - 8, n, n), (0, n, n - 8, n), (8, n, n, n), (1, n, n, n)]
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        for offset, rows, depth, stride in layouts:
            memory.fill_(-1)
            a = view(offset, (rows, depth), (stride, 1), dtype)
            b = view(4 * n * n + offset, (n, depth), (stride, 1), dtype).T
            assert_as_accurate(flag_gems.mm(a, b), a.clone() @ b.clone(), a.double() @ b.double())
    for offset, length, stride in [(0, n, 64), (0, n - 5, 64), (0, n, 72), (1, n - 5, 64), (0, n, 64)]:
        memory.fill_(-1)
        head = n * stride
        qkv = [view(offset + i * 2 * head, (1, 2, length, 64), (2 * head, head, stride, 1)) for i in range(3)]
        upstream = normal(1, 2, length, 64)
        ours = result_and_gradients(flag_gems.scaled_dot_product_attention, qkv, upstream)
        stock, exact = (
            result_and_gradients(F.scaled_dot_product_attention, [x.clone() for x in qkv], upstream, dtype)
            for dtype in (None, torch.float64)
        )
        assert_as_accurate(ours, stock, exact)
    assert_ran("mm", "attention_backward")
