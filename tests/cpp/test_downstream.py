import os
import re
import subprocess
from pathlib import Path

import pytest

from flag_gems.dispatch.cpp import extension
from tests.harness import DEVICE

PROJECT = Path(__file__).parents[2] / "cpp/tests/downstream"


@pytest.mark.slow
def test_another_cmake_project_finds_the_targets_and_launches_a_kernel(built, on_stand_in, tmp_path):
    prefix = extension.build_facts().cmake_prefix_path
    subprocess.run(["cmake", "-S", PROJECT, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)

    def run(device, environment, policy="triton"):
        environment = {**environment, "FLAGGEMS_POLICY": policy, "USE_C_EXTENSION": "0"}
        return subprocess.run(
            [tmp_path / "multiply", device], env=environment, capture_output=True, text=True
        )

    here, on_driver = run(DEVICE, os.environ), run("cuda:1", on_stand_in)
    for done in (here, on_driver):
        assert done.returncode == 0, done.stderr
        assert "Dispatch: C++" in done.stdout and re.search(r"mm +2 +0", done.stdout)
    assert here.stdout.split()[:2] == ["128", "288"]
    refused = run(DEVICE, os.environ, policy="fastest")
    assert refused.returncode == 1 and "FLAGGEMS_POLICY is 'fastest'" in refused.stderr
