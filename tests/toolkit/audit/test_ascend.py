"""These install Ascend's compiler from PyPI."""

import json
from pathlib import Path

import pytest

from flag_gems.cli.main import main
from flag_gems.toolkit.audit import ascend

pytestmark = pytest.mark.slow

_FLAWED = """
import json, sys
sys.path.append(sys.argv[1])
from flawed_kernels import *
from flag_gems.backends import named_target
from flag_gems.toolkit.audit import inspect_launch

target = named_target("ascend910b")
launches = {
    "copy": copying(target),
    "product": multiplying(target),
    "huge copy": copying(target, block=65536),
    "huge product": multiplying(target, m=256, k=1024),
    "odd block": multiplying(target, k=8.5),
    "assembly": assembling(target),
}
found = {name: inspect_launch(launch, target).findings for name, launch in launches.items()}
print(json.dumps({name: [finding.check for finding in findings] for name, findings in found.items()}))
"""

_CRASHING = """
import json, subprocess, sys
sys.path.append(sys.argv[1])
from flawed_kernels import copying
from flag_gems.backends import named_target
from flag_gems.toolkit.audit import inspect_launch

target, real, faults = named_target("ascend910b"), subprocess.run, sys.argv[2:]

def run(command, **options):
    is_faulty = faults and command[0].endswith("triton-adapter-opt")
    return real(["sh", "-c", faults.pop()] if is_faulty else command, **options)

subprocess.run = run
print(json.dumps([[finding.check for finding in inspect_launch(copying(target), target).findings], faults]))
"""
_CRASH = "kill -SEGV $$"


def test_the_command_sets_up_the_compiler_and_uses_it(capfd):
    assert main(["audit", "--target", "ascend910b", "--op", "rope_", "--dtype", "bfloat16", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["triton"] == "3.2.0"
    assert {call["op"] for kernel in report["kernels"] for call in kernel["calls"]} == {"rope_"}


def test_the_vendors_compiler_rejects_flawed_kernels(capfd):
    venv = ascend.location()
    ascend.prepare(venv)
    assert ascend.run_python(venv, ["-c", _FLAWED, str(Path(__file__).parent)]) == 0
    assert json.loads(capfd.readouterr().out) == {
        "copy": [],
        "product": [],
        "huge copy": ["fit"],
        "huge product": ["fit"],
        "odd block": ["compile"],
        "assembly": ["compile"],
    }


@pytest.mark.parametrize(
    ("faults", "findings"), [([_CRASH] * 2, []), ([_CRASH] * 3, ["compile"]), (["exit 1"], ["compile"])]
)
def test_a_compiler_that_crashes_gets_two_more_tries_and_one_that_refuses_none(faults, findings, capfd):
    venv = ascend.location()
    ascend.prepare(venv)
    assert ascend.run_python(venv, ["-c", _CRASHING, str(Path(__file__).parent), *faults]) == 0
    assert json.loads(capfd.readouterr().out) == [findings, []]


def test_a_padded_broadcast_and_a_strided_power_compile(capfd):
    ops = ["--op=select_backward", "--op=linalg_vector_norm"]
    assert main(["audit", "--target", "ascend910b", "--dtype", "bfloat16", *ops]) == 0, capfd.readouterr().out
