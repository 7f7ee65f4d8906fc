import json
import shlex
import subprocess

import pytest

from flag_gems.backends.catalog import load_catalog
from flag_gems.cli.setup import main
from tests.install.local_index import PYTHON, snapshot, versions

BACKENDS = load_catalog().backends
OTHER_PYTHON = next(b for b in BACKENDS.values() if not b.interpreted and PYTHON not in b.python)


def test_the_list_works_without_torch(command):
    rows = [" ".join(line.split()) for line in command("flaggems-setup", "--list").stdout.splitlines()]
    assert len(rows) == len(BACKENDS) + 2
    assert f"acme Acme [rev b] {PYTHON} triton none configuration only" in rows
    assert "nvidia-cuda133 NVIDIA GPUs, CUDA 13 3.12 flagtree, triton CUDA compiled only" in rows


def test_the_list_as_json(capsys):
    assert main(["--list", "--json", "ascend-cann850"]) == 0
    assert json.loads(capsys.readouterr().out) == [
        {
            "name": "ascend-cann850",
            "vendor": "ascend",
            "hardware": "Huawei Ascend 910B, CANN 8.5",
            "python": ["3.11"],
            "compilers": ["flagtree", "triton"],
            "cmake_backend": "NPU",
            "verified": "compiled",
        }
    ]


def test_a_dry_run_changes_nothing_and_prints_commands_that_work(command, bare):
    before = snapshot(bare)
    done = command("flaggems-setup", "acme", "--dry-run", "--json")
    assert done.returncode == 0
    assert snapshot(bare) == before

    steps = json.loads(done.stdout)["steps"]
    assert "export ACME_HOME='" in steps[-2]
    subprocess.run(shlex.split(steps[0].removeprefix("Fetch: ")), check=True)
    assert list(bare.work_folder.rglob("triton-3.6.0+acme.dist-info"))


def test_an_install_is_kept_when_no_backend_is_named(command, bare):
    done = command("flaggems-setup", "acme", "--json")
    outcome = json.loads(done.stdout)
    assert outcome["versions"] == versions(bare) == {"torch": "2.10.0+acme", "triton": "3.6.0+acme"}
    assert "acme sdk/bin" in outcome["warnings"][0]

    assert "acme is up to date" in command("flaggems-setup").stdout
    assert "Nothing to do." in command("flaggems-setup", "--dry-run").stdout
    assert "Point FLAGGEMS_BACKENDS_FILE" in command("flaggems-setup", FLAGGEMS_BACKENDS_FILE="").stderr


def test_a_failed_install_says_why_and_exits_with_1(command, tmp_path):
    done = command("flaggems-setup", "acme", "--index", f"vendor={tmp_path / 'pypi'}")
    assert done.returncode == 1
    assert "Could not fetch triton==3.6.0+acme" in done.stderr
    assert "The environment is as it was." in done.stderr


def test_being_terminated_while_verifying_undoes_the_install(command, bare, tmp_path):
    own = tmp_path / "acme.yaml"
    (tmp_path / "env.sh").write_text("kill -TERM $PPID; sleep 1")
    own.write_text(f'{own.read_text()}    source: "{tmp_path}/env.sh"\n')
    before = snapshot(bare)

    assert command("flaggems-setup", "acme").returncode == 130
    assert snapshot(bare) == before


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["acne"], {}, "did you mean 'acme'"),
        (["acme", "--compiler", "flagtree"], {}, "acme has only triton"),
        (["acme"], {"COMPILER": "flagtree"}, "a backend that has flagtree: nvidia-cuda133"),
        (["acme"], {"COMPILER": "gcc"}, "COMPILER=gcc names no compiler"),
        ([OTHER_PYTHON.name], {}, f"needs Python {OTHER_PYTHON.python[0]}"),
        ([OTHER_PYTHON.name, "--dry-run"], {}, f"uv venv --python {OTHER_PYTHON.python[0]}"),
        (["acme", "--index", "mirror"], {}, "where NAME is pypi or vendor"),
        (["acme", "--index", "vendor=/no/wheels"], {}, "neither a URL nor an existing folder"),
        (["acme", "--pip", "no-such-pip"], {}, "no such command"),
        (["--list"], {"FLAGGEMS_BACKENDS_FILE": "/no/file.yaml"}, "/no/file.yaml: cannot be read"),
    ],
)
def test_a_bad_request_says_what_would_work_and_changes_nothing(arguments, variables, message, command, bare):
    before = snapshot(bare)
    done = command("flaggems-setup", *arguments, **variables)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert snapshot(bare) == before
