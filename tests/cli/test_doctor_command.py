import json
import os
import shlex
import subprocess

import pytest

from flag_gems import __version__
from flag_gems.cli.main import main
from tests.install.local_index import Index


@pytest.fixture
def doctor(command):
    def run(**options):
        report = json.loads(command("flaggems", "doctor", "--json", **options).stdout)
        return {check["name"]: check for check in report["checks"]}

    return run


def test_a_kernel_really_runs_here(capsys):
    code = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (code, report["ok"]) == (0, True), report
    assert report["checks"][-1]["name"] == "kernel"
    assert report["checks"][-1]["status"] == "ok"


def test_help_and_version_work_without_torch(command):
    assert command("flaggems", "--version").stdout == f"flaggems {__version__}\n"
    assert "doctor" in command("flaggems", "--help").stdout
    assert command("flaggems").returncode == 2


def test_a_missing_torch_is_met_with_the_command_to_run(command):
    done = command("flaggems", "doctor")
    assert done.returncode == 1
    assert "needs torch and triton" in done.stdout
    assert done.stdout.endswith("To mend:\n  flaggems-setup\n")


def test_missing_sdk_pieces_and_variables_come_with_their_mends(command, doctor, bare, tmp_path):
    command("flaggems-setup", "acme")

    checks = doctor()
    assert checks["backend"]["detail"].startswith("acme, because torch.acme is set")
    assert checks["devices"]["detail"].startswith("acme:1: target cautious")
    assert checks["sdk"]["detail"] == f"missing: {tmp_path}/acme sdk/bin"
    assert "ACME_HOME is not set" in checks["variables"]["detail"]
    assert shlex.split(checks["variables"]["fix"]) == ["source", str(bare.activation_script)]
    assert checks["kernel"]["status"] == "failed"  # This torch is a stand-in.

    (tmp_path / "acme sdk/bin").mkdir(parents=True)
    checks = doctor(activate=True)
    assert [checks[name]["status"] for name in ("sdk", "variables", "versions", "compiler")] == ["ok"] * 4


@pytest.mark.parametrize(
    ("name", "version", "check", "detail"),
    [
        ("flagtree", "0.7.0", "compiler", "flagtree 0.7.0, triton 3.6.0+acme: each overwrites"),
        ("triton", "3.9.0", "versions", "acme has triton==3.6.0+acme, and 3.9.0 is installed"),
    ],
)
def test_a_compiler_installed_on_top_is_found(name, version, check, detail, command, doctor, bare, tmp_path):
    command("flaggems-setup", "acme")
    wheel = Index(tmp_path / "other").add_compiler(name, version)
    subprocess.run(["uv", "pip", "install", "--python", bare.python, wheel], check=True)

    found = doctor()[check]

    assert detail in found["detail"]
    assert found["fix"] == "flaggems-setup acme"


def test_a_broken_driver_is_shown_with_its_own_words(doctor, tmp_path):
    (tmp_path / "npu-smi").write_text("#!/bin/sh\necho dcmi module initialize failed; exit 1\n")
    (tmp_path / "npu-smi").chmod(0o755)
    driver = doctor(PATH=f"{tmp_path}{os.pathsep}/nowhere")["driver"]
    assert (driver["status"], driver["detail"]) == (
        "failed",
        "`npu-smi info` fails (dcmi module initialize failed)",
    )
