"""Our launches equal Triton's own, byte for byte. With USE_C_EXTENSION=1, these are the C++ layer's."""

import threading

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.dispatch.cpp import extension, layer
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.engine import using_engine
from flag_gems.runtime.triton_adapter.gluon import why_no_gluon
from tests.launch.reference import empty, fresh_engine, on_device, triton_launches
from tests.launch.stand_in import launch_counts, recording

MAP_DIGITS = 256
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
FIRST_OF_EACH_FILE = {op.planner.__module__: op for op in reversed(OPS.values())}


@pytest.fixture(autouse=True)
def _enabled(monkeypatch):
    if extension.is_asked_for() and not extension.build_facts().USES_TRITON_JIT:
        monkeypatch.delattr(extension.native(), "general_launcher")  # It would pass for the CUDA launcher.
    with using_engine(fresh_engine()), flag_gems.use_gems(strict=True):
        assert layer.is_active() == extension.is_asked_for()
        yield


def assert_launches_as_triton(op, args, kwargs=None, forced=None, call=None):
    wanted = triton_launches(op, args, kwargs, forced)
    with recording() as got:
        call(*args, **kwargs or {}) if call else calls.run(op, *args, **kwargs or {})
    assert got == wanted
    return got


def check_case(op, case, device="cuda:0", forced=None):
    """On the first call, then replayed on other tensors and another stream."""
    side = torch.cuda.Stream(device)
    kept, recorded = [], []
    for stream in (torch.cuda.default_stream(device), side):
        # Entering a stream makes its device current, which would leave our device guard untried.
        with torch.cuda.stream(stream), torch.cuda.device(0):
            kept.append(on_device(case.args, device))
            kwargs = {name: on_device(value, device) for name, value in case.kwargs.items()}
            recorded.append(assert_launches_as_triton(op, kept[-1], kwargs, forced))
    first, replayed = recorded
    assert {(launch.device, launch.stream) for launch in replayed} == {(side.device.index, side.cuda_stream)}
    assert all(a.parameters != b.parameters for a, b in zip(first, replayed, strict=True))
    return first


def first_case(op):
    return next(iter(op.cases(torch.bfloat16)))


def has_tensor_maps(launches):
    return any(len(value) == MAP_DIGITS for launch in launches for value in launch.parameters)


@pytest.mark.parametrize("op", FIRST_OF_EACH_FILE.values(), ids=lambda op: op.name)
def test_each_kind_of_op_launches_as_triton_does(op):
    for device in ("cuda:0", "cuda:1"):
        check_case(op, first_case(op), device)
    assert torch.cuda.current_device() == 0
    assert flag_gems.stats()[op.name].triton == 4


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.float64], ids=str)
def test_a_number_reaches_a_kernel_in_each_dtypes_own_form(dtype):
    # Triton's own launcher would pass a small integer in 32 bits.
    for value in (2**40 + 3, -2.7e12) if dtype == torch.int64 else (True, 3, -2.7):
        x = empty(100, dtype=dtype)
        assert_launches_as_triton(OPS["fill_"], (x, value), call=torch.Tensor.fill_)


@pytest.mark.parametrize("name", ["mm", "attention"])
def test_the_cases_above_include_tensor_maps(name):
    assert has_tensor_maps(check_case(OPS[name], first_case(OPS[name])))


@pytest.mark.skipif(bool(why_no_gluon()), reason=str(why_no_gluon()))
@pytest.mark.parametrize("name", ["attention", "attention_backward"])
def test_attentions_hopper_form_launches_as_triton_does(name):
    (case,) = (case for case in OPS[name].cases(torch.bfloat16) if case.label == "head 128 grouped")
    assert f"hopper_{name}" in [launch.kernel for launch in check_case(OPS[name], case)]


@pytest.mark.slow
@every_op
def test_every_case_launches_as_triton_does(op):
    for case in op.cases(torch.bfloat16):
        check_case(op, case)


@pytest.mark.slow
@every_op
def test_portable_variants_with_wide_indices_launch_as_triton_does(op):
    forced = {"tma": False, "wide": True}
    with using_engine(fresh_engine(forced)):
        assert not has_tensor_maps(check_case(op, first_case(op), forced=forced))


def test_run_time_scalars_and_views_reach_the_kernel_through_aten():
    for offset, alpha, beta in ((0, 0.5, 3.0), (8, -1e30, 2.5), (64, 7, 2)):
        a, b, bias = empty(70, 64)[offset // 8 :][:32], empty(64, 32), empty(128)[offset : offset + 32]
        factors = {"beta": beta, "alpha": alpha}
        assert_launches_as_triton(OPS["addmm"], (bias, a, b), factors, call=torch.addmm)


def test_an_empty_out_is_resized_and_written():
    for out in (empty(0), empty(0)):
        with recording() as launches:
            assert torch.mm(empty(32, 64), empty(64, 32), out=out) is out
        assert out.shape == (32, 32)
        address = out.data_ptr().to_bytes(8, "little").hex()
        assert any(value.startswith(address) for value in launches[-1].parameters)


def test_dropout_draws_a_seed_on_the_device_at_every_call():
    q = empty(1, 2, 64, 16)
    for _ in range(2):
        before = launch_counts()
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
        assert launch_counts() == (before[0] + 1, before[1] + 1)


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_a_thread_with_no_context_can_launch(device):
    a, b, out = (empty(*shape, device=device) for shape in ((32, 64), (64, 32), (2, 32, 32)))
    torch.mm(a, b, out=out[0])
    with recording() as got:
        thread = threading.Thread(target=torch.mm, args=(a, b), kwargs={"out": out[1]})
        thread.start()
        thread.join()
    assert got == triton_launches(OPS["mm"], (a, b), {"out": out[1]})


def test_backward_launches_on_the_forward_pass_device_and_stream():
    stream = torch.cuda.Stream(1)
    with torch.cuda.stream(stream):
        x, weight = (empty(*shape, device="cuda:1").requires_grad_() for shape in ((64, 128), (128,)))
        y = F.rms_norm(x, (128,), weight)
    with recording() as launches:
        y.backward(torch.empty_like(y))
    assert flag_gems.stats()["rms_norm_backward"].triton == 1
    assert {(launch.device, launch.stream) for launch in launches} == {(1, stream.cuda_stream)}


def test_a_first_call_and_a_replay_can_be_captured_in_a_graph():
    """The stand-in refuses to synchronise, or to launch on the default stream, during a capture."""
    a, b, stream = empty(32, 64), empty(64, 32), torch.cuda.Stream()
    with recording() as launches, torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        torch.mm(a, b), torch.mm(a, b)
    assert [launch.stream for launch in launches if launch.kernel == "gemm"] == [stream.cuda_stream] * 2


def test_decoding_passes_its_length_to_one_kernel_and_can_be_captured():
    q, cache, stream = empty(2, 32, 1, 64), empty(2, 8, 4096, 64), torch.cuda.Stream()

    def step(length):
        with recording() as launches:
            F.scaled_dot_product_attention(q, cache[:, :, :length], cache[:, :, :length], enable_gqa=True)
        return launches[0]

    step(100), step(101)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        short, long = step(102), step(4000)
    assert (short.kernel, short.grid, short.stream) == (long.kernel, long.grid, stream.cuda_stream)
    for launch, length in ((short, 102), (long, 4000)):
        assert length.to_bytes(8, "little").hex() in launch.parameters
