"""The script's own logic, around a Python that only notes its arguments. CI runs the real stages."""

import os
import re
import signal
import subprocess
import sys
import time
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmark.compile_ahead import jobs_of
from flag_gems.backends import named_target
from flag_gems.toolkit.measure.workloads import selected_ops
from tools.missing_packages import NEEDED

SCRIPT = Path(__file__).parents[2] / "tools/qualify.sh"

FIRST = ("scenarios", "training")
SECOND = ("compile", "headline", "repeats", "kernels", "tune")

PYTHON = """#!/bin/bash
printf '%s\\t' "$@" >>"$CALLS"; echo >>"$CALLS"
case "$*" in
    *active_backend*) echo nvidia-cuda133 ;;
    *"${FAIL:-nothing}"*) echo "a failure"; exit 1 ;;
    *"${DIE_ONCE:-nothing}"*) mkdir "$CALLS.died" && exit 75 || exit 0 ;;
    *"${HANG:-nothing}"*) exec sleep 60 ;;
esac
"""
SANITIZER = """#!/bin/bash
echo "sanitizer $2 ${*: -1} $PYTORCH_NO_CUDA_MEMORY_CACHING" >>"$CALLS"
"""


@pytest.fixture
def device(tmp_path):
    """The environment of a machine with a device."""
    for name, text in (("python3", PYTHON), ("compute-sanitizer", SANITIZER)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": str(tmp_path / "calls")}


def qualify(*arguments, cwd, **variables):
    environment = {"PATH": os.environ["PATH"]} | variables
    return subprocess.run([SCRIPT, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def verdicts(folder):
    return [
        line.partition(" in ")[0].split(None, 1) for line in (folder / "summary.txt").read_text().splitlines()
    ]


def test_every_stage_runs_though_one_fails_and_paths_stay_text(device, tmp_path):
    out = "it's $(touch spoiled) *"
    done = qualify("--out", out, "--commit=a b", cwd=tmp_path, FAIL="tune --budget", **device)
    assert done.returncode == 1
    stages = (*FIRST, *SECOND, "cpp", "benchmark", "tests", "sanitizer", "rivals")
    assert verdicts(tmp_path / out) == [[name, "failed" if name == "tune" else "passed"] for name in stages]
    assert "==== tune" in (tmp_path / out / "qualify.log").read_text()
    calls = (tmp_path / "calls").read_text()
    assert calls.count(f"\t--results={tmp_path / out}/results\t") == calls.count("\t--commit=a b\t") == 6
    assert [line for line in calls.splitlines() if line.startswith("sanitizer")] == [
        "sanitizer memcheck tiny 1",
        "sanitizer racecheck tiny 1",
        "sanitizer memcheck full 1",
    ]
    assert not (tmp_path / "spoiled").exists()


def test_chosen_stages_run_in_the_order_given(device, tmp_path):
    assert qualify("--out=out", "rivals", "kernels", cwd=tmp_path, **device).returncode == 0
    assert verdicts(tmp_path / "out") == [["rivals", "passed"], ["kernels", "passed"]]


def test_a_stage_that_hangs_is_stopped_and_the_next_runs(device, tmp_path):
    done = qualify("--out=out", "--seconds=10", "repeats", "kernels", cwd=tmp_path, HANG="repeat_", **device)
    assert done.returncode == 1
    assert verdicts(tmp_path / "out") == [["repeats", "ran out of time or was killed"], ["kernels", "passed"]]


def test_what_matters_most_comes_first(device, tmp_path):
    assert qualify("--out=out", "first", cwd=tmp_path, **device).returncode == 0
    assert [name for name, _ in verdicts(tmp_path / "out")] == list(FIRST)
    names = [op.name for op in selected_ops(None)]
    assert names[:4] == ["mm", "attention", "attention_backward", "rms_norm"] and names[5] == "rope"


def test_a_fresh_folder_takes_over_from_an_earlier_one(device, tmp_path):
    qualify("--out=earlier", "kernels", cwd=tmp_path, **device)
    (tmp_path / "earlier/journals/kernels.txt").write_text("passed one\n")
    qualify("--out=fresh", "--resume=earlier", "kernels", cwd=tmp_path, **device)
    assert (tmp_path / "fresh/journals/kernels.txt").read_text() == "passed one\n"
    qualify("--out=fresh", "kernels", cwd=tmp_path, **device)
    assert not (tmp_path / "fresh/journals/kernels.txt").exists()


def test_a_process_that_lost_its_device_is_replaced(device, tmp_path):
    assert qualify("--out=out", "headline", cwd=tmp_path, DIE_ONCE="test_ops", **device).returncode == 0
    assert (tmp_path / "calls").read_text().count("test_ops.py") == 2


def test_the_kernels_compile_within_their_stages():
    """At two seconds a kernel on 15 cores, with 15 seconds to start them."""
    shares = {name: int(seconds) for name, seconds in re.findall(r"\[(\w+)\]=(\d+)", SCRIPT.read_text())}
    assert sum(shares.values()) == 25 * 60
    for work, seconds in (("headline", shares["compile"]), ("benchmark", shares["benchmark"] / 2)):
        assert 15 + jobs_of(work, named_target("sm_90"))[1] * 2 / 15 < seconds


def test_ctrl_c_stops_the_stage_and_the_script(device, tmp_path):
    running = subprocess.Popen(
        [SCRIPT, "--out=out", "kernels", "tune"],
        cwd=tmp_path,
        env=device | {"HANG": "tests/ops"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    calls = tmp_path / "calls"
    while running.poll() is None and not (calls.exists() and "tests/ops" in calls.read_text()):
        time.sleep(0.05)
    os.killpg(running.pid, signal.SIGINT)
    assert running.wait(timeout=15) == 130
    assert "tune" not in calls.read_text().split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kernel"], "'kernel' is no option or stage"),
        (["--out"], "needs a value"),
        (["--wheels=."], "no .whl"),
    ],
)
def test_a_bad_request_exits_2_before_any_stage(arguments, message, device, tmp_path):
    done = qualify(*arguments, cwd=tmp_path, **device)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_missing_packages_are_named_and_wheels_supply_them(tmp_path):
    pip = pytest.importorskip("pip")
    venv.create(tmp_path / "bare")
    (tmp_path / "only pip").mkdir()
    (tmp_path / "only pip/pip").symlink_to(pip.__path__[0])
    with zipfile.ZipFile(tmp_path / "platformdirs-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("platformdirs.py", "")
        wheel.writestr(
            "platformdirs-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: platformdirs\nVersion: 1\n"
        )
        wheel.writestr("platformdirs-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("platformdirs-1.dist-info/RECORD", "")
    bare = {"PYTHON": "bare/bin/python", "PYTHONPATH": str(tmp_path / "only pip")}
    without, with_wheel = (qualify(*extra, cwd=tmp_path, **bare) for extra in ([], ["--wheels", "."]))
    assert (without.returncode, with_wheel.returncode) == (2, 2)
    assert "platformdirs" in without.stderr
    assert "lacks torch" in with_wheel.stderr and "platformdirs" not in with_wheel.stderr


@pytest.mark.skipif(sys.version_info < (3, 11), reason="tomllib is new in Python 3.11")
def test_the_script_asks_for_every_dependency_of_the_package():
    import tomllib

    project = tomllib.loads((SCRIPT.parents[1] / "pyproject.toml").read_text())["project"]
    assert {Requirement(text).name for text in project["dependencies"]} <= set(NEEDED)
