import dataclasses
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import flag_gems
from benchmark import launch_kernels
from benchmark.bench import Bench
from benchmark.op_timing import time_op
from benchmark.run_file import OURS, RESULTS, STOCK, read_run
from benchmark.session import Session
from flag_gems.backends import named_target
from flag_gems.ops.baselines import BASELINES
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.engine import using_engine
from flag_gems.toolkit.measure.check import WrongResult
from flag_gems.toolkit.measure.clocks import HostClock, device_clock
from flag_gems.toolkit.measure.workloads import declared_workloads
from flag_gems.toolkit.tune.tasks import plan_of
from tests.benchmark.spoiling import spoiling
from tests.harness import interpreter_only

pytestmark = interpreter_only

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def self_test():
    return Bench(CPU, device_clock(CPU), "device", seconds=0)


def tiny(op):
    return next(declared_workloads([OPS[op]], [torch.float32], "tiny"))


def options(**given):
    names = ("op", "dtype", "shapes", "compile", "results", "commit", "job", "side")
    return types.SimpleNamespace(**dict.fromkeys(names) | {"size": "quick", "clock": "device"} | given)


def test_a_run_on_a_device_saves_and_prints_its_figures(tmp_path, monkeypatch):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.benchmark.made_up_device",
        "-p",
        "no:cacheprovider",
    ]
    command += ["benchmark/test_ops.py", "benchmark/test_growth.py", "--op=mm", "--commit=abc"]
    command += [f"--results={tmp_path}/new/run.json", f"--benchmark-json={tmp_path}/theirs.json"]
    # pytest-benchmark turns itself off in what it takes for one of xdist's workers.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    run = read_run(tmp_path / "new/run.json")
    assert (run.commit, run.versions["torch"]) == ("abc", torch.__version__)
    assert sorted(row.suite for row in run.rows) == ["growth", "growth", "ops", "ops"]
    row = next(row for row in run.rows if row.case == "tiny")
    assert (row.flops, row.speedups) == (2 * 136 * 80 * 48, pytest.approx({STOCK: 3}))
    assert run.ceilings == pytest.approx({"copy": 2 * 1024 / 6e-6, "bfloat16": 2 * 16**3 / 6e-6})
    assert row.of_ceiling == pytest.approx(row.flops / run.ceilings["bfloat16"] / 2e-6)
    assert done.stdout.count("3.00x") == 4
    theirs = json.loads((tmp_path / "theirs.json").read_text())["benchmarks"]
    assert [one["stats"]["median"] for one in theirs] == pytest.approx([2e-6] * 3)


def test_the_interpreter_saves_nothing(tmp_path):
    with pytest.raises(pytest.UsageError, match="not speed"):
        Session(options(results=str(tmp_path / "run.json")))
    before, session = set(RESULTS.iterdir()), Session(options(op=["bmm"], size="full"))
    (workload,) = session.workloads
    session.keep(time_op(session.bench, workload)[0])
    assert (workload.case.label, len(session.run.rows)) == ("tiny", 1)
    assert set(RESULTS.iterdir()) == before


def test_a_wrong_kernel_of_ours_is_not_timed():
    with (
        using_engine(spoiling("gemm")),
        pytest.raises(WrongResult, match=r"result 0 differs in 69.. of 6912"),
    ):
        time_op(self_test(), tiny("bmm"))


def test_a_rival_that_is_wrong_or_missing_is_left_out_with_the_reason(monkeypatch):
    rivals = {
        "right": torch.matmul,
        "wrong": lambda a, b: -a @ b,
        "missing": lambda a, b: __import__("no_such"),
    }
    monkeypatch.setitem(BASELINES, "bmm", dataclasses.replace(BASELINES["bmm"], rivals=rivals))
    row, _ = time_op(self_test(), tiny("bmm"))
    assert list(row.seconds) == [OURS, STOCK, "right"]
    assert row.absent["missing"] == "no_such is not installed" and "differs in" in row.absent["wrong"]


def test_a_dense_reference_checks_the_result_and_is_not_timed():
    row, _ = time_op(self_test(), tiny("latent_attention"))
    assert list(row.seconds) == [OURS] and row.of_ceiling is not None


@pytest.mark.parametrize(("op", "through_aten"), [("bmm", 1), ("rms_norm_backward", 1), ("rope", 0)])
def test_host_time_takes_the_path_of_a_script_for_our_side_alone(op, through_aten):
    class Counting(HostClock):
        def seconds(self, calls):
            before = flag_gems.stats()[op].triton
            super().seconds(calls)
            return [1 + flag_gems.stats()[op].triton - before]

    row, _ = time_op(Bench(CPU, Counting(torch.cpu, repeats=1), "host", seconds=0), tiny(op))
    assert (row.seconds[OURS], row.seconds[STOCK], row.of_ceiling) == (1 + through_aten, 1, None)


def test_peak_memory_is_counted_for_each_side_apart(monkeypatch):
    held = [1000]
    monkeypatch.setattr(torch.cpu, "memory_allocated", lambda: 1000, raising=False)
    monkeypatch.setattr(torch.cpu, "max_memory_allocated", lambda: max(held), raising=False)
    monkeypatch.setattr(torch.cpu, "reset_peak_memory_stats", held.clear, raising=False)
    calls = {"large": lambda: held.append(1900), "small": lambda: held.append(1200)}
    assert self_test().peak_bytes(calls, beyond_inputs=True) == {"large": 900, "small": 200}
    assert self_test().peak_bytes(calls, beyond_inputs=False) == {"large": 1900, "small": 1200}


def test_the_sanitizer_sees_every_variant_that_model_shapes_use():
    target = named_target("sm_90")
    every = list(declared_workloads(list(OPS.values()), [torch.bfloat16], "full"))
    chosen = launch_kernels.cheapest_of_each_form(every, target)

    def variants(workloads):
        choices = ((workload.op, plan_of(workload, target).choice) for workload in workloads)
        return {(op, choice and choice.variant) for op, choice in choices}

    assert variants(chosen) == variants(every) and len(chosen) < len(every)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    # FlexAttention has no backward on the CPU.
    [
        name
        for name, baseline in BASELINES.items()
        if baseline.compiled_rivals and name != "attention_backward"
    ],
)
def test_compiled_rivals_agree_with_pytorch(op):
    row, _ = time_op(dataclasses.replace(self_test(), compiled_rivals=True), tiny(op))
    assert set(BASELINES[op].compiled_rivals) <= set(row.seconds), row.absent
