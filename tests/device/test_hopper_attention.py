"""Attention's Hopper form against fp64. No interpreter runs Gluon, so only these tests see its values."""

import contextlib
import faulthandler
import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.ops.attention.programmable_ops import programmable_op
from flag_gems.ops.attention.reference import Attention
from flag_gems.runtime.triton_adapter.gluon import why_no_gluon
from flag_gems.toolkit.comparer import Rounding, difference
from tests.harness import DEVICE, running_as

KERNELS = {"hopper_attention", "hopper_attention_backward"}
OPS = ("attention",)
BF16, FP16 = torch.bfloat16, torch.float16
FEW_PROCESSORS = {"processors": 3}
"""Each program then takes many items."""


def heads_of(*kinds):
    return pytest.mark.parametrize(("dim", "dtype"), kinds, ids=lambda x: str(x).removeprefix("torch."))


every_head = heads_of((128, BF16), (64, BF16), (128, FP16), (64, FP16))
most_heads = heads_of((128, BF16), (64, BF16), (64, FP16))


@pytest.fixture(autouse=True)
def _on_hopper(_on_a_device):
    if DEVICE != "cuda" or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if reason := why_no_gluon():
        pytest.skip(reason)
    # Nothing interrupts a kernel that waits on a barrier for ever, short of ending its process.
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    yield
    torch.cuda.synchronize()
    faulthandler.cancel_dump_traceback_later()


def normal(shape, dtype, layout="tokens", std=1.0):
    """(batch, heads, length, dim). A "slice" is cut from a wider tensor that is otherwise NaN."""
    batch, heads, length, dim = shape
    values = (torch.randn(shape, device=DEVICE) * std).to(dtype)
    if layout == "heads":
        return values
    spare = 3 * (layout == "slice")
    whole = values.new_full((batch, length + spare, heads + spare, dim), math.nan)
    return whole[:, :length, :heads].transpose(1, 2).copy_(values)


def operands(batch, heads, kv_heads, queries, keys, dim, dtype, layout="tokens", std=1.5):
    q = normal((batch, heads, queries, dim), dtype, layout, std)
    return [q, *(normal((batch, kv_heads, keys, dim), dtype, layout) for _ in "kv")]


def both_passes(function, inputs, *upstream):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    gradients = torch.autograd.grad(results, leaves, upstream)
    names = [*("out", "lse")[: len(results)], "q", "k", "v"]
    return {name: x.detach() for name, x in zip(names, (*results, *gradients), strict=True)}


def in_fp64(inputs, out, grad, grad_lse=None, **options):
    """Delta comes from our rounded `out`, as in any fused backward."""
    call = Attention(*(x.double() for x in inputs), inputs[0].shape[3] ** -0.5, **options)
    result, lse, _ = call.forward()
    q, k, v, *_ = call.backward(grad.double(), grad_lse, out.double())
    return {"out": result, "lse": lse, "q": q, "k": k, "v": v}


def faults_in(got, wanted, label):
    rounding = Rounding(torch.finfo(got["out"].dtype).eps, 2, fused=True)
    roundings = dict.fromkeys(got, rounding) | {"lse": Rounding(2**-16, 2, fused=True)}
    found = {name: difference(x, wanted[name], roundings[name]) for name, x in got.items()}
    return [f"{label}, {name}: {fault[:300]}" for name, fault in found.items() if fault]


@contextlib.contextmanager
def on_hopper_form(limits=None, shares=1):
    with running_as(ops=OPS, limits=limits, specialised=True, shares=shares) as witness:
        yield
    assert set(witness.kernels) >= KERNELS


def sdpa(causal):
    return lambda *x: flag_gems.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True)


DENSE = [
    # Batch, heads, those of k and v, queries, keys; causal; layout; limits; shares.
    ((1, 1, 1, 128, 128), False, "heads", None, 1),
    ((1, 1, 1, 512, 512), True, "heads", None, 1),
    ((1, 3, 3, 65, 65), False, "slice", FEW_PROCESSORS, 1),
    ((1, 2, 1, 17, 17), True, "tokens", None, 1),
    ((2, 4, 2, 333, 333), True, "slice", FEW_PROCESSORS, 1),
    ((2, 4, 1, 333, 333), False, "tokens", FEW_PROCESSORS, 2),
    ((1, 4, 1, 129, 129), True, "tokens", None, 4),
    ((2, 2, 2, 100, 700), True, "heads", FEW_PROCESSORS, 1),
    ((2, 2, 1, 700, 100), True, "tokens", FEW_PROCESSORS, 1),
    ((1, 3, 1, 260, 77), False, "tokens", None, 1),
    ((2, 12, 4, 1153, 1153), True, "tokens", None, 1),
    ((9, 32, 32, 256, 256), False, "heads", None, 1),
]


@every_head
def test_dense_and_causal(dim, dtype):
    faults = []
    for sizes, causal, layout, limits, shares in DENSE:
        inputs = operands(*sizes, dim, dtype, layout)
        grad = normal(inputs[0].shape, dtype, layout)
        with on_hopper_form(limits, shares):
            got = both_passes(sdpa(causal), inputs, grad)
        wanted = in_fp64(inputs, got["out"], grad, right=0 if causal else None)
        faults += faults_in(got, wanted, (sizes, causal))
    assert not faults, "\n".join(faults)


def faults_with_options(sizes, dim, dtype, limits, left=None, right=0, offset=0, ids=(None, None)):
    inputs = operands(*sizes, dim, dtype)
    grad = normal(inputs[0].shape, dtype)
    grad_lse = torch.randn(grad.shape[:3], device=DEVICE)
    options = (None, None, None, left, right, offset, None, dim**-0.5, None, None, "input", *ids)
    with on_hopper_form(limits):
        got = both_passes(lambda *x: programmable_op(*x, *options)[:2], inputs, grad, grad_lse)
    visibility = {"left": left, "right": right, "offset": offset, "q_segments": ids[0], "k_segments": ids[1]}
    return faults_in(
        got, in_fp64(inputs, got["out"], grad, grad_lse, **visibility), (sizes, left, right, offset)
    )


WINDOWS = [
    # Sizes; limits; left, right, offset. Some leave queries with no key, and keys with no query.
    ((1, 2, 1, 700, 700), FEW_PROCESSORS, 255, 0, 0),
    ((2, 2, 2, 515, 515), FEW_PROCESSORS, 3, 0, 0),
    ((1, 2, 1, 600, 600), None, 130, 70, 0),
    ((1, 2, 1, 600, 600), None, 200, None, 0),
    ((1, 4, 2, 200, 900), FEW_PROCESSORS, 100, 0, 700),
    ((1, 2, 2, 900, 200), FEW_PROCESSORS, 50, 0, 0),
    ((1, 2, 1, 600, 300), FEW_PROCESSORS, 150, 0, -300),
    ((2, 12, 4, 1153, 1153), None, 511, 0, 0),
]


@most_heads
def test_windows(dim, dtype):
    faults = [x for sizes, *options in WINDOWS for x in faults_with_options(sizes, dim, dtype, *options)]
    assert not faults, "\n".join(faults)


@most_heads
def test_segments(dim, dtype):
    def documents(batch, length, count):
        return (torch.rand(batch, length, device=DEVICE) < count / length).cumsum(1).int()

    padded = documents(2, 700, 3)
    padded[0, :300] = padded[1, 650:] = -1
    scattered = torch.randint(-1, 3, (1, 400), dtype=torch.int32, device=DEVICE)
    cases = [
        ((1, 2, 1, 640, 640), None, 0, documents(1, 640, 0)),
        ((2, 4, 2, 700, 700), FEW_PROCESSORS, 0, padded),
        ((2, 2, 2, 700, 700), FEW_PROCESSORS, None, padded),
        ((1, 2, 1, 400, 400), FEW_PROCESSORS, 0, scattered),
        ((2, 12, 4, 1153, 1153), None, 0, documents(2, 1153, 3)),
    ]
    faults = []
    for sizes, limits, right, ids in cases:
        faults += faults_with_options(sizes, dim, dtype, limits, right=right, ids=(ids, ids))
    assert not faults, "\n".join(faults)


def faults_when_packed(heads, q_lengths, k_lengths, causal, limits, dim, dtype, shares=1, left=None):
    """Five rows of NaN lie before the first sequence and after the last."""
    q_starts, k_starts = ([*itertools.accumulate(x, initial=5)] for x in (q_lengths, k_lengths))
    inputs = operands(1, *heads, q_starts[-1] + 5, k_starts[-1] + 5, dim, dtype)
    for x in inputs:
        x[:, :, :5] = x[:, :, -5:] = math.nan
    grad = normal(inputs[0].shape, dtype)
    of_q, of_k = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in (q_starts, k_starts))

    def attend(*batched):
        packed = (x[0].transpose(0, 1) for x in batched)
        bounds = (max(q_lengths), of_q, max(k_lengths), of_k)
        out = flag_gems.flash_attn_varlen_func(*packed, *bounds, causal=causal, window_size=(left, None))
        return out.transpose(0, 1)[None]

    with on_hopper_form(limits, shares):
        got = both_passes(attend, inputs, grad)
    wanted = {name: torch.zeros_like(x, dtype=torch.float64) for name, x in got.items()}
    for rows, cols in zip(*(map(slice, x, x[1:]) for x in (q_starts, k_starts)), strict=True):
        places = {"out": rows, "q": rows, "k": cols, "v": cols}
        own = [x[:, :, places[name]] for name, x in zip("qkv", inputs, strict=True)]
        sides = {"left": left, "right": 0 if causal else None, "offset": own[1].shape[2] - own[0].shape[2]}
        exact = in_fp64(own, got["out"][:, :, rows], grad[:, :, rows], **sides)
        for name, place in places.items():
            wanted[name][:, :, place] = exact[name]
    return faults_in(got, wanted, (q_lengths, k_lengths, causal))


@most_heads
def test_packed_sequences(dim, dtype):
    uneven, many = [300, 1, 0, 128, 65, 257], [37 * n % 600 for n in range(40)]
    cases = [
        ((2, 1), [256], [256], True, None),
        ((4, 2), uneven, uneven, True, FEW_PROCESSORS),
        ((2, 2), uneven, uneven, False, FEW_PROCESSORS),
        ((2, 1), [100, 400, 30, 0], [450, 130, 0, 40], True, FEW_PROCESSORS),
        ((8, 2), many, many, True, None),
    ]
    faults = [x for case in cases for x in faults_when_packed(*case, dim, dtype)]
    assert not faults, "\n".join(faults)


def test_packed_sequences_with_a_window_in_shares():
    lengths = [600, 70, 333]
    assert not faults_when_packed((4, 1), lengths, lengths, True, FEW_PROCESSORS, 128, BF16, 2, left=150)


def test_segments_with_a_window():
    ids = (torch.arange(900, device=DEVICE)[None] // 500).int()
    assert not faults_with_options((1, 2, 1, 900, 900), 128, BF16, FEW_PROCESSORS, left=300, ids=(ids, ids))


def test_a_diagonal_that_misses_the_tiles_corners():
    assert not faults_with_options((1, 2, 1, 300, 501), 128, BF16, FEW_PROCESSORS, offset=201)


@heads_of((128, BF16), (64, FP16))
def test_huge_scores_pick_one_key(dim, dtype):
    """Each query is a multiple of its own key, so that its peak stands far above the rest."""
    for size in (8, 500, 12000):
        k = normal((1, 2, 300, dim), dtype).sign() * size
        v, grad = (normal(k.shape, dtype) for _ in range(2))
        with on_hopper_form():
            got = both_passes(sdpa(True), [k * 1.25, k, v], grad)
        assert not faults_in(
            {name: got[name] for name in ("out", "v")}, {"out": v.double(), "v": grad.double()}, size
        )


def test_streams_and_replayed_graphs_share_nothing():
    inputs = operands(4, 16, 4, 1024, 1024, 128, BF16)
    grad = normal(inputs[0].shape, BF16)
    streams = [torch.cuda.Stream() for _ in range(3)]
    with on_hopper_form():
        first = both_passes(sdpa(True), inputs, grad)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = both_passes(sdpa(True), inputs, grad)
        for _ in range(4):
            results = [replayed]
            for x in replayed.values():
                x.fill_(math.nan)
            graph.replay()
            for stream in streams:
                with torch.cuda.stream(stream):
                    results.append(both_passes(sdpa(True), inputs, grad))
            torch.cuda.synchronize()
            for got in results:
                assert all(torch.equal(got[name], first[name]) for name in ("out", "k", "v"))
                assert not faults_in(got, {name: x.double() for name, x in first.items()}, "a repeat")


def test_a_large_call_takes_it_unforced_and_repeats_under_deterministic_algorithms():
    inputs = operands(8, 16, 4, 1024, 1024, 128, BF16)
    grad = normal(inputs[0].shape, BF16)

    def stock(*x):
        return F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)

    with running_as(ops=OPS) as witness:
        usual = both_passes(stock, inputs, grad)
    assert set(witness.kernels) >= KERNELS
    torch.use_deterministic_algorithms(True)
    try:
        with running_as(ops=OPS) as witness:
            first, second = (both_passes(stock, inputs, grad) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert set(witness.kernels) & KERNELS == {"hopper_attention"}
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not faults_in(usual, {name: x.double() for name, x in first.items()}, "the two backward passes")
