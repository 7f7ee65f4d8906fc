"""FlagGems' names, called as the vLLM, SGLang and TransformerEngine plug-ins call them."""

import importlib
import math
import random
import subprocess
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import flag_gems
from flag_gems.backends.catalog import catalog
from flag_gems.ops import derived
from flag_gems.ops.catalog import OPS
from tests.harness import (
    DEVICE,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    exact,
    interpreter_only,
    running_as,
    with_gradients,
)
from tests.ops.test_attention import ROUNDINGS, by_definition

NOTHING = ("topk_softmax",)
"""It has no ATen overload, so only our own functions launch anything."""

START_UP = """
from flag_gems.runtime.backend.device import DeviceDetector
from flag_gems.runtime.backend.device_finder import DeviceDetector as Moved
from flag_gems.runtime import backend, device, torch_device_fn
import flag_gems, torch

found = DeviceDetector()
backend.set_torch_backend_device_fn(found.vendor_name)
assert Moved is DeviceDetector and vars(device) == vars(found) == vars(flag_gems.runtime.device)
assert (found.name, found.vendor_name) == (flag_gems.device, flag_gems.vendor_name)
assert backend.gen_torch_device_object() is torch_device_fn is getattr(torch, found.name)
assert backend.get_torch_backend_device_fn() is getattr(torch.backends, found.name)
assert found.device_count == torch_device_fn.device_count() and found.support_int64
assert torch._C._parse_dispatch_key(found.dispatch_key) and not torch.cuda.is_initialized()
"""


def test_the_plug_ins_first_imports_give_the_devices_facts():
    subprocess.run([sys.executable, "-c", START_UP], check=True)
    with pytest.raises(ValueError, match="GEMS_VENDOR=other"):
        flag_gems.runtime.backend.set_torch_backend_device_fn("other")


@pytest.mark.parametrize(
    ("vendor", "facts"),
    [("nvidia", ("cuda", "CUDA", True, True)), ("ascend", ("npu", "PrivateUse1", False, True))],
)
def test_the_facts_come_from_the_backends_file(vendor, facts, monkeypatch):
    monkeypatch.setattr(flag_gems.runtime.backend, "active_backend", lambda: catalog().of_vendor(vendor)[0])
    found = flag_gems.runtime.backend.DeviceDetector()
    assert (found.name, found.dispatch_key, found.support_fp64, found.support_bf16) == facts


def test_each_aten_op_has_a_function_that_nothing_shadows():
    packets = {x.partition(".")[0] for op in OPS.values() for x in op.aten if op.name != "csr_mm"}
    names = {name for name in packets if hasattr(torch.ops.aten, name)} | derived.names().keys()
    assert len(names) > 400 and names <= {*dir(flag_gems)} & {*dir(flag_gems.ops)}
    for name in names:
        assert (
            getattr(flag_gems, name) is getattr(flag_gems.ops, name)
            and getattr(flag_gems, name).__name__ == name
        )
    assert not {"sum", "max", "round"} & {
        *flag_gems.__all__,
        *flag_gems.ops.__all__,
        *flag_gems.fused.__all__,
    }


CALLS = {
    "add": (lambda f, x, y: f(x, y, alpha=2), torch.add),
    "mul": (lambda f, x, y: f(x, 0.5) + f(x, y), torch.mul),
    "add_": (lambda f, x, y: f(x.clone(), y), torch.Tensor.add_),
    "mul_": (lambda f, x, y: f(x.clone(), 3) + y, torch.Tensor.mul_),
    "copy_": (lambda f, x, y: f(torch.empty_like(x), y[0]) * x, torch.Tensor.copy_),
    "true_divide": (lambda f, x, y: f(x, y.abs() + 1) + f(x, 4), torch.div),
    "clamp": (lambda f, x, y: f(x, -0.5, 0.5) + f(y, min=0), torch.clamp),
    "sqrt": (lambda f, x, y: f(x * x + y * y), torch.sqrt),
    "sum": (lambda f, x, y: f(x) + f(y, 1), torch.sum),
    "sum_dim": (lambda f, x, y: f(x, 1) + f(y, [0], True).sum() + f(x), torch.sum),
    "mean": (lambda f, x, y: f(x * y), torch.mean),
    "max_dim": (lambda f, x, y: f(x + y, 1)[0], torch.max),
    "softmax": (lambda f, x, y: f(x, 1) + f(y, dim=0), torch.softmax),
    "addcdiv": (
        lambda f, x, y: f(x, y, x.abs() + 1, 0.5),
        lambda *args: args[0] + args[3] * args[1] / args[2],
    ),
    "div_mode": (lambda f, x, y: f(x, 0.5, "floor") * y, lambda x, by, mode: x.div(by, rounding_mode=mode)),
    "where_self": (lambda f, x, y: f(x > 0, x, y), torch.where),
    "pow_scalar": (lambda f, x, y: f(2, x) * y, torch.pow),
    "cat": (lambda f, x, y: f([x, y], 1), torch.cat),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_runs_the_kernel_without_enable_and_has_gradients(name):
    r, (use, stock) = Tensors(), CALLS[name]
    ours = lambda *inputs: use(getattr(flag_gems, name), *inputs)  # noqa: E731
    inputs = r(5, 7, grad=True), r(5, 7, grad=True)
    assert check(ours, *inputs, reference=lambda *inputs: use(stock, *inputs), ops=NOTHING).launches
    with torch.inference_mode(), running_as(ops=NOTHING) as ran:
        assert_accurate(ours(*inputs), use(stock, *exact(*inputs)))
    assert ran.launches


def test_a_function_that_writes_is_seen_by_autograd():
    r = Tensors()
    x, out = r(4), r(4)
    with running_as(ops=NOTHING) as ran:
        assert flag_gems.exp_out(x, out) is out and flag_gems.add_(out, 1) is out
        with pytest.raises(RuntimeError, match="leaf Variable"):
            flag_gems.mul_(r(4, grad=True), 2)
    assert len(ran.launches) == 2 and out._version == 2
    assert_accurate(out, x.double().cpu().exp() + 1)


@pytest.mark.parametrize("enabled", [NOTHING, ("add", "bitwise_and")], ids=["alone", "enabled"])
def test_what_a_function_leaves_to_pytorch_is_right_and_counted_once(enabled):
    x, bits = Tensors()(4).to(torch.complex64), torch.arange(4, device=DEVICE)
    with running_as(ops=enabled, strict=False) as ran:
        got = flag_gems.add(x, 2), flag_gems.bitwise_and_scalar(bits, 1)
    assert torch.equal(got[0], x + 2) and got[1].tolist() == [0, 1, 0, 1] and len(ran.launches) == 1
    assert sum(flag_gems.stats()["add"].reasons.values()) == 1
    with running_as(ops=enabled), pytest.raises(flag_gems.FallbackError):
        flag_gems.add(x, x)


def test_a_function_leaves_other_threads_modes_and_compilers_alone():
    r = Tensors()
    x = r(8, 8)
    with running_as(ops=NOTHING, strict=False) as ran:
        with FlopCounterMode(display=False) as counter:
            flag_gems.mm_out(x, x, out=torch.empty_like(x))
        with derived._OnTriton():
            (other := threading.Thread(target=torch.add, args=(x, x))).start()
            other.join()
        softmax = flag_gems.softmax
        compiled = torch.compile(
            lambda x: softmax(x, 1) + flag_gems.sum_dim(x, 1), backend="eager", fullgraph=True
        )
        torch.testing.assert_close(compiled(x), x.softmax(1) + x.sum(1))
    assert not ran.launches and counter.get_total_flops() == 2 * 8**3


@pytest.mark.parametrize("path", ["", ".ops", ".fused", ".modules", ".runtime"])
def test_an_absent_name_points_to_the_page(path):
    module = importlib.import_module(f"flag_gems{path}")
    with pytest.raises(AttributeError, match=r"'svd'. docs/flaggems.md"):
        module.svd  # noqa: B018
    with pytest.raises(ImportError, match=r"'svd'. docs/flaggems.md"):
        exec(f"from flag_gems{path} import svd", {})
    assert not hasattr(module, "svd")


def test_a_submodule_that_is_still_being_imported_is_not_called_absent(monkeypatch):
    half_run = types.ModuleType("flag_gems.runtime.half_run")
    monkeypatch.setitem(sys.modules, half_run.__name__, half_run)
    exec("from flag_gems.runtime import half_run", names := {})
    assert names["half_run"] is half_run


@every_dtype
def test_moe_sum_and_silu_and_mul_out_fill_their_last_argument(dtype):
    r = Tensors(dtype)
    rows, joint, total, gated = r(9, 3, 70), r(9, 140), r(9, 70), r(70, 9).T
    with running_as("sm_90", ops=NOTHING) as ran:
        assert flag_gems.moe_sum(rows, total) is None
        assert flag_gems.silu_and_mul_out(joint[:, :70], joint[:, 70:], gated) is gated
    assert len(ran.launches) == 2 and total._version == gated._version == 1
    rows, joint = exact(rows, joint)
    assert_accurate(total, rows.sum(1))
    assert_accurate(gated, F.silu(joint[:, :70]) * joint[:, 70:])


def test_they_may_overwrite_an_input_and_have_gradients():
    def both(rows, up):
        total = torch.empty_like(up)
        flag_gems.moe_sum(rows, total)
        return flag_gems.silu_and_mul_out(total.clone(), up, total)

    r = Tensors()
    inputs = r(4, 2, 8, grad=True), r(4, 8, grad=True)
    assert check(both, *inputs, reference=lambda rows, up: F.silu(rows.sum(1)) * up, ops=NOTHING).launches
    gate, up = r(4, 8), r(4, 8)
    wanted = F.silu(gate) * up
    torch.testing.assert_close(flag_gems.silu_and_mul_out(gate, up, gate), wanted)
    with pytest.raises(ValueError, match=r"it must be \(4, 8\)"):
        flag_gems.silu_and_mul_out(gate, up, r(1, 4, 8))
    with pytest.raises(ValueError, match=r"output has shape \(4, 2\)"):
        flag_gems.moe_sum(r(4, 2, 8), r(4, 2))


def aligned(ids, block, experts):
    flat, slots, owners = ids.flatten().tolist(), [], []
    for expert in range(experts):
        own = [slot for slot, named in enumerate(flat) if named == expert]
        slots += own + [len(flat)] * (-len(own) % block)
        owners += [expert] * math.ceil(len(own) / block)
    return slots, owners


@pytest.mark.parametrize("seed", range(10))
def test_slots_are_aligned_to_blocks_in_both_forms(seed):
    pick = random.Random(seed)
    experts, block = pick.choice([1, 5, 40, 300]), pick.choice([1, 4, 6, 16, 256])
    shape, generator = (pick.choice([0, 1, 9, 70]), pick.randint(1, 4)), torch.Generator().manual_seed(seed)
    ids = torch.randint(-(seed % 2), experts, shape, generator=generator).to(
        DEVICE, pick.choice([torch.int32, torch.int64])
    )
    mapping = torch.arange(experts, dtype=torch.int32, device=DEVICE).roll(1) - 1
    length = ids.numel() + experts * (block - 1)
    outs = [ids.new_full((size,), -7, dtype=torch.int32) for size in (length, -(-length // block), 1)]
    with running_as(pick.choice([None, "sm_90"]), ops=NOTHING) as ran:
        flag_gems.moe_align_block_size_triton(ids, experts, block, *outs)
        mapped = flag_gems.moe_align_block_size(ids, block, experts, mapping, pad_sorted_ids=True)
    assert ran.kernels == ["place_slots", "pad_blocks"] * 2
    slots, owners = aligned(ids, block, experts)
    assert outs[0].tolist() == slots + [ids.numel()] * (length - len(slots)) and outs[2].tolist() == [
        len(slots)
    ]
    assert outs[1].tolist() == owners + [-1] * (len(outs[1]) - len(owners))
    assert len(mapped[0]) == len(outs[1]) * block and torch.equal(mapped[0][:length], outs[0])
    assert torch.equal(mapped[1], mapping[outs[1]].where(outs[1] >= 0, -1))
    assert torch.equal(mapped[2], outs[2])
    by_pytorch = OPS["moe_align_block_size"].reference(ids, experts, block, None, length, len(outs[1]))
    assert all(map(torch.equal, by_pytorch, outs))
    sizes = len(mapped[0]), len(mapped[1])
    by_pytorch = OPS["moe_align_block_size"].reference(ids, experts, block, mapping, *sizes)
    assert all(map(torch.equal, by_pytorch, mapped))


def test_a_batch_of_padding_fills_no_block():
    with running_as(ops=NOTHING) as ran:
        aligned = flag_gems.moe_align_block_size(torch.full((2, 2), -1, device=DEVICE), 2, 2)
    assert "pad_blocks" in ran.kernels and [x.tolist() for x in aligned] == [[4] * 6, [-1] * 3, [0]]


@interpreter_only
def test_a_bad_expert_id_and_a_short_result_are_errors():
    ids, few = torch.tensor([[0, 1]]), torch.zeros(1, dtype=torch.int32)
    for bad in (-2, 4):
        with running_as(ops=NOTHING), pytest.raises(IndexError, match="an id that is no expert's"):
            flag_gems.moe_align_block_size(torch.tensor([[0, bad]]), 4, 4)
    with pytest.raises(ValueError, match="sorted_token_ids has 1 entries, and this routing may need 8"):
        flag_gems.moe_align_block_size_triton(ids, 4, 4, few, few, few)
    with pytest.raises(ValueError, match="must be positive"):
        flag_gems.moe_align_block_size(ids, 0, 4)


@every_dtype
def test_rms_norms_passes_serve_an_autograd_function(dtype):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            y, inv_rms = flag_gems.rms_norm_forward(x, [24], weight, 1e-3)
            assert (inv_rms.shape, inv_rms.dtype) == ((6,), torch.float32)
            ctx.save_for_backward(x, inv_rms.view(2, 3), weight)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, inv_rms, weight = ctx.saved_tensors
            return flag_gems.rms_norm_backward(grad, x, inv_rms, [24], weight, 1e-3)

    r = Tensors(dtype)
    inputs = r(2, 3, 24, grad=True), r(24, grad=True)
    check(Norm.apply, *inputs, reference=lambda x, weight: F.rms_norm(x, [24], weight, 1e-3), ops=NOTHING)
    assert flag_gems.stats()["rms_norm"].triton == flag_gems.stats()["rms_norm_backward"].triton == 1


@every_dtype
@pytest.mark.parametrize("masked", [None, "boolean", "additive"])
def test_attentions_passes_give_its_gradients(dtype, masked):
    r = Tensors(dtype)
    q, k, v = r(2, 4, 20, 16, grad=True), r(2, 2, 20, 16, grad=True), r(2, 2, 20, 16, grad=True)
    mask = {None: None, "boolean": r(20, 20) > 0, "additive": r(20, 20)}[masked]
    if masked:
        mask[3] = False if masked == "boolean" else -(2.0**12)
    options = {"is_causal": not masked, "scale": 0.3, "enable_gqa": True}

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            out, m = flag_gems.scaled_dot_product_attention_forward(
                *inputs, attn_mask=mask, dropout_p=0.0, **options
            )
            ctx.save_for_backward(*inputs, out, m)
            return out

        @staticmethod
        def backward(ctx, grad):
            return flag_gems.scaled_dot_product_attention_backward(grad, *ctx.saved_tensors, mask, **options)

    with running_as(ops=NOTHING) as ran:
        got = with_gradients(Attention.apply, q, k, v)
        fused = with_gradients(
            lambda *x: flag_gems.scaled_dot_product_attention(*x, mask, **options), q, k, v
        )
    assert "attention_grad_kv" in ran.kernels[:4]
    if masked == "additive":  # fp32 rounds the scores of that row, so fp64 is no guide to it.
        assert all(map(torch.equal, got, fused))
        return
    wanted = with_gradients(lambda *x: by_definition(*x, *exact(mask), **options), *exact(q, k, v))
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs, roundings=ROUNDINGS)


@every_dtype
def test_attentions_statistics_are_base_two_log_sums(dtype):
    r = Tensors(dtype)
    q, k = r(1, 2, 5, 16), r(1, 2, 9, 16)
    _, m = flag_gems.scaled_dot_product_attention_forward(q, k, k)
    assert_accurate(m, (torch.matmul(*exact(q, k.mT)) / 4).logsumexp(-1) / math.log(2))
    with pytest.raises(NotImplementedError, match="no dropout"):
        flag_gems.scaled_dot_product_attention_forward(q, k, k, dropout_p=0.1)
    with pytest.raises(ValueError, match="equal heads unless enable_gqa"):
        flag_gems.scaled_dot_product_attention_forward(r(1, 4, 5, 16), k, k)
