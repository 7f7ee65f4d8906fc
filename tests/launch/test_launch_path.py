"""Runs the `checks_*.py` of this folder, which need a process that has the stand-in for a driver."""

import pytest

from tests.launch.stand_in import run_python


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_python_launch_path_passes_its_checks(on_stand_in, marks):
    files = [f"tests/launch/checks_{name}.py" for name in ("launches", "executor", "scripts", "tuning")]
    run_python(on_stand_in, "-m", "pytest", "-q", "-m", marks, *files)


def test_a_stand_in_with_the_h100s_name_routes_by_the_shipped_table(on_stand_in, tmp_path):
    named = on_stand_in | {"STAND_IN_NAME": "NVIDIA H100 80GB HBM3", "FLAGGEMS_CACHE_DIR": str(tmp_path)}
    run_python(named, "-m", "pytest", "-q", "tests/launch/checks_shipped_table.py")
