import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from flag_gems.backends.catalog import load_catalog
from tests.install.local_index import PYTHON, add_flag_gems, make_venv, snapshot

SCRIPT = Path(__file__).parents[2] / "setup.sh"
OTHER_PYTHON = next(
    b for b in load_catalog().backends.values() if not b.interpreted and PYTHON not in b.python
)


def setup_sh(venv, *arguments, **variables):
    variables = os.environ | {"FLAGGEMS_VENV": str(venv)} | variables
    return subprocess.run(
        [SCRIPT, *arguments], env=variables, cwd=venv.parent, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--tests"], {}, "unknown option --tests"),
        (["nvidia", "amd"], {}, "name one backend"),
        (["nvidia-cuda13", "--test"], {}, "did you mean 'nvidia-cuda133'"),
        (["cpu-interpreter"], {"COMPILER": "flagtree"}, "has only triton"),
        (["cpu-interpreter"], {"ENABLE_CPP": "yes"}, "it must be 0 or 1"),
        (["cpu-interpreter"], {"ENABLE_CPP": "1", "CXX": "no-such-c++"}, "needs a C++20 compiler"),
        ([OTHER_PYTHON.name], {}, f"needs Python {OTHER_PYTHON.python[0]}"),
    ],
)
def test_a_bad_request_stops_before_any_change(arguments, variables, message, pypi, tmp_path):
    environment = add_flag_gems(make_venv(tmp_path / "a venv"))
    before = snapshot(environment)

    done = setup_sh(environment.prefix, *arguments, **variables)

    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert snapshot(environment) == before


def test_a_backend_with_no_cpp_layer_is_refused_before_a_venv_is_made(tmp_path):
    done = setup_sh(tmp_path / "venv", "hygon-dtk2604", ENABLE_CPP="1")
    assert (done.returncode, "hygon-dtk2604 has no C++ layer" in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "venv").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "torch", "triton"),
    [
        ("cpu-interpreter", "2.16.0", "3.9.0"),
        ("nvidia-cuda128", "2.10.0", "3.6.0"),
        ("nvidia-cuda133", "2.11.0", "3.6.0"),
    ],
)
def test_a_real_install_runs_a_kernel(backend, torch, triton, tmp_path):
    venv = tmp_path / "a venv"
    try:
        for state in ("installed", "up to date"):
            done = setup_sh(venv, backend, COMPILER="triton")
            assert f"{backend} is {state}: torch {torch}, triton {triton}." in done.stdout, done.stderr
        doctor = subprocess.run([venv / "bin/flaggems", "doctor", "--json"], capture_output=True, text=True)
        checks = json.loads(doctor.stdout)["checks"]
        assert [check for check in checks if check["status"] != "ok"] == []
        assert checks[-1]["name"] == "kernel"
    finally:
        shutil.rmtree(venv, ignore_errors=True)  # Gigabytes, which pytest would keep.
