import json
import subprocess
import sys

from tests.harness import interpreter_only

TRAINING = """
import sys, torch, neighbour
from flag_gems import device
layer = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8), torch.nn.Dropout()).to(device)
layer(torch.randn(4, 8, device=device)).softmax(-1).square().sum().backward()
print(__name__, sys.argv[1:])
"""

WRONG_IN_ONE_PLACE = """
import torch, triton, triton.language as tl
from flag_gems import device
from flag_gems.ops.pointwise import kernels

@triton.jit
def mul(x, y):
    return tl.where(x == 5, 0.5, x * y)

kernels.mul = mul
x = torch.arange(6.0, device=device).view(2, 3)
(x * x).exp()
"""


def flaggems_run(folder, source, *options, arguments=()):
    (folder / "neighbour.py").write_text("")
    (script := folder / "my script.py").write_text(source, encoding="utf-8-sig")
    command = "import sys; from flag_gems.cli.main import main; sys.exit(main())"
    return subprocess.run(
        [sys.executable, "-c", command, "run", *options, script, *arguments], capture_output=True, text=True
    )


def test_a_script_runs_as_under_python_and_every_call_agrees(tmp_path):
    done = flaggems_run(
        tmp_path, TRAINING, "--check", "--json", "--exclude", "sum", arguments=["--check", "-x"]
    )
    assert (done.returncode, done.stdout) == (0, "__main__ ['--check', '-x']\n"), done.stderr
    report = json.loads(done.stderr.splitlines()[-1])
    assert {"addmm", "rms_norm_backward", "softmax"} <= report["ops"].keys() and "sum" not in report["ops"]
    assert (report["checked"], report["disagreements"]) == (
        sum(x["triton"] for x in report["ops"].values()),
        {},
    )


def test_check_names_the_wrong_op_with_its_shapes_and_its_worst_element(tmp_path):
    done = flaggems_run(tmp_path, WRONG_IN_ONE_PLACE, "--check")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == (
        "  mul, in 1 calls. The first: mul.Tensor(float32[2, 3], float32[2, 3]): result 0 differs in 1 of 6 "
        "elements; at [1, 2] it is 0.5, and PyTorch has 25.0"
    )


def test_the_report_follows_a_failure_and_the_status_is_the_scripts(tmp_path):
    done = flaggems_run(tmp_path, "import sys\ntry:\n    1 / 0\nfinally:\n    sys.exit(7)")
    assert (done.returncode, "flag_gems on" in done.stderr) == (7, True)
    done = flaggems_run(tmp_path, "1 / 0")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr and "runpy" not in done.stderr


def test_a_missing_script_is_a_bad_request(capsys):
    from flag_gems.cli.main import main

    assert main(["run", "absent.py"]) == 2
    assert "no script at absent.py" in capsys.readouterr().err


@interpreter_only
def test_tune_is_reached_after_the_optimizers_step(tmp_path):
    source = TRAINING + "torch.optim.SGD(layer.parameters()).step()"
    done = flaggems_run(tmp_path, source, "--tune", "--budget", "5")
    assert done.returncode == 0
    assert "tunes nothing in the interpreter" in done.stderr


@interpreter_only
def test_replay_reaches_enable_and_cannot_be_checked(tmp_path):
    assert "turns off replay: CUDA graphs need" in flaggems_run(tmp_path, "", "--replay").stderr
    refused = flaggems_run(tmp_path, "", "--replay", "--check")
    assert refused.returncode == 2 and "give one of them" in refused.stderr
