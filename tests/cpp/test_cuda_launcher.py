"""Runs the checks that need the stand-in for a driver, with the C++ layer on."""

import pytest

from tests.launch.stand_in import run_python


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_cuda_launcher_passes_its_checks(built, on_stand_in, marks):
    files = [f"tests/launch/checks_{name}.py" for name in ("launches", "scripts", "tuning")]
    files.append("tests/cpp/checks_cuda_launcher.py")
    failing_kernels = (
        "tests/launch/checks_executor.py::test_a_kernel_that_fails_is_a_decline_with_one_warning"
    )
    environment = on_stand_in | {"USE_C_EXTENSION": "1"}
    run_python(environment, "-m", "pytest", "-q", "-m", marks, *files, failing_kernels)
