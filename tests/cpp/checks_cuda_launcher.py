"""The CUDA launcher on the stand-in: what needs no Python, and what it leaves to the general launcher."""

import collections
import concurrent.futures
import ctypes
import dataclasses
import inspect
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import flag_gems
from flag_gems.dispatch.cpp import extension
from flag_gems.dispatch.cpp.executor import ReplayExecutor
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.engine import current_engine, using_engine
from flag_gems.runtime.plan import Launch, Plan
from flag_gems.runtime.registry import aten_overload
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from tests.cpp.profiling import our_python_calls
from tests.launch.checks_executor import run_echo
from tests.launch.reference import empty, fresh_engine, on_device, triton_launches
from tests.launch.stand_in import launch_counts, recording


@pytest.fixture(autouse=True)
def _enabled(built):
    with using_engine(fresh_engine()), flag_gems.use_gems(policy="triton"):
        yield


def through_aten(op):
    return op.reference if inspect.isbuiltin(op.reference) else aten_overload(op.aten[0])


DISPATCHED = [op for op in OPS.values() if op.aten or op.custom_op]
FIRST_OF_EACH_FILE = {op.planner.__module__: op for op in reversed(DISPATCHED)}
WAITS_FOR_DATA = {"nonzero"}


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, id=op.name, marks=() if op in FIRST_OF_EACH_FILE.values() else pytest.mark.slow)
        for op in DISPATCHED
        if op.name not in WAITS_FOR_DATA
    ],
)
def test_a_hit_in_the_dispatcher_runs_no_python_and_launches_as_triton_does(op):
    call = getattr(torch.ops.flag_gems, op.name) if op.custom_op else through_aten(op)
    case = next(iter(op.cases(torch.bfloat16)))
    first, second = (on_device(case.args, "cuda:0") for _ in range(2))
    kwargs = {name: on_device(value, "cuda:0") for name, value in case.kwargs.items()}
    call(*first, **kwargs)
    wanted = triton_launches(op, second, kwargs)
    with recording() as got, our_python_calls() as entered:
        call(*second, **kwargs)
    assert got == wanted and not entered


def test_composites_without_gradients_run_no_python():
    x, weight = empty(2, 4, 64, 64), empty(64).requires_grad_()
    runs = []
    for _ in range(3):
        with torch.no_grad(), recording() as launches, our_python_calls() as entered:
            F.scaled_dot_product_attention(F.rms_norm(x, (64,), weight), x, x)
        runs.append((launches, entered))
    (first, _), _, (last, entered) = runs
    assert len(first) == 2 and last == first and not entered


def test_hits_go_on_while_another_thread_holds_the_gil():
    a, products = empty(64, 64), 9
    a @ a
    driver, interval = ctypes.PyDLL("libcuda.so.1"), sys.getswitchinterval()  # PyDLL keeps the GIL.
    start = driver.stand_in_launches()
    worker = threading.Thread(target=torch.linalg.multi_dot, args=([a] * (products + 1),))
    with recording():
        driver.stand_in_hold()
        worker.start()
        while driver.stand_in_launches() == start and worker.is_alive():
            time.sleep(0.001)
        sys.setswitchinterval(1000)
        driver.stand_in_release()
        deadline = time.monotonic() + 10
        while (launched := driver.stand_in_launches() - start) < products and time.monotonic() < deadline:
            pass
        sys.setswitchinterval(interval)
        worker.join()
    assert launched == products


def test_threads_on_two_devices_each_launch_on_their_own_stream():
    streams = [torch.cuda.Stream(index % 2) for index in range(4)]

    def multiply(stream):
        with torch.cuda.stream(stream):
            a = empty(64, 64, device=stream.device)
            for _ in range(300):
                a @ a

    with recording() as launches, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(multiply, streams))
    counts = collections.Counter((launch.device, launch.stream) for launch in launches)
    assert counts == {(stream.device.index, stream.cuda_stream): 300 for stream in streams}
    assert flag_gems.stats()["mm"].triton == 1200


def test_a_call_that_policy_leaves_to_pytorch_runs_no_python_even_under_strict():
    a = empty(64, 64)
    with flag_gems.use_gems(policy="auto", strict=True):
        a @ a
        ours, native = launch_counts()
        with our_python_calls() as entered:
            a @ a
    assert launch_counts() == (ours, native + 1) and not entered
    assert flag_gems.stats()["mm"].native == 2


def test_running_out_of_memory_keeps_its_type():
    tall = empty(2**16, 64)
    tall @ tall.T
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        for a in (tall, tall[16:]):  # A replay, and a first call.
            with pytest.raises(torch.OutOfMemoryError):
                a @ a.T
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("works", [True, False])
def test_on_a_fork_the_cuda_launcher_is_used_only_once_its_self_check_passes(works, monkeypatch):
    real = ReplayExecutor._for_self_check

    def emulated(*args):
        def action(slots):
            with recording() as launches:
                real(*args)(slots)
            if works:
                run_echo(*launches)

        return action

    monkeypatch.setattr(ReplayExecutor, "_for_self_check", emulated)
    a = empty(64, 64)
    with using_engine(fresh_engine(stock_triton=False)):
        a @ a
        wanted = triton_launches(OPS["mm"], (a, a))
        with recording() as got, our_python_calls() as entered:
            a @ a
    assert got == wanted and bool(entered) != works


@triton.jit
def takes_every_scalar(out, flag, count, real, host, double: tl.float64, negative, large, huge):
    tl.store(out, tl.where(flag, count + negative + large, real + host + double + huge))


@triton.jit
def makes_a_descriptor(x, rows):
    described = tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [16, 64])
    described.store([tl.program_id(0) * 16, 0], described.load([0, 0]))


def launched_by(launch, slots):
    plan = Plan((), (launch,), None, 0, 0, None, None, first_buffer=len(slots))
    program = ReplayExecutor(current_engine().executor).program(plan, slots[0].device)
    with recording() as launches, our_python_calls() as entered:
        program(slots)
    return launches, entered


def scalars_launch():
    arguments = {
        "out": TensorSpec((1,), (1,), torch.bfloat16, slot=0),
        **{name: ScalarSpec(slot, kind) for slot, (name, kind) in enumerate(_RUN_TIME.items(), 1)},
        **_CONSTANT,
    }
    return Launch(takes_every_scalar, 2, arguments, {})


_RUN_TIME = {"flag": bool, "count": int, "real": float, "host": float, "double": float}
_CONSTANT = {"negative": -3, "large": 2**40, "huge": 1e300}
_VALUES = (True, -(2**41) - 1, 7, torch.tensor(0.25), 0.1)


@pytest.mark.parametrize(
    ("options", "in_python"),
    [({}, False), ({"num_ctas": 2}, True), ({"launch_cooperative_grid": True}, True)],
)
def test_scalars_of_every_type_are_packed_and_special_launches_go_to_triton(options, in_python):
    out = empty(1)
    got, entered = launched_by(dataclasses.replace(scalars_launch(), options=options), [out, *_VALUES])
    values = (kind(value) for kind, value in zip(_RUN_TIME.values(), _VALUES, strict=True))
    with recording() as wanted:
        takes_every_scalar[(2,)](out, *values, **_CONSTANT, **options)
    assert got == wanted and bool(entered) == in_python


def test_a_second_device_needs_python_only_with_libtriton_jit():
    (launch,), entered = launched_by(scalars_launch(), [empty(1, device="cuda:1"), *_VALUES])
    assert launch.device == 1 and bool(entered) == extension.build_facts().USES_TRITON_JIT


def test_a_kernel_that_needs_scratch_memory_gets_it():
    x = empty(64, 64)
    launch = Launch(makes_a_descriptor, 4, {"x": TensorSpec(x.shape, x.stride(), x.dtype, 0), "rows": 64}, {})
    got, entered = launched_by(launch, [x])
    triton.set_allocator(lambda size, alignment, stream: empty(size, dtype=torch.uint8))
    with recording() as wanted:
        makes_a_descriptor[(4,)](x, 64)
    assert got == wanted and int(got[0].parameters[-2], 16) and not entered
