"""Host time for a small call against PyTorch's own, with the driver's share left out. It needs no GPU."""

import json
import statistics

import pytest

from flag_gems.dispatch.cpp import extension
from tests.launch import stand_in

MOST_TIMES_NATIVE = {"Python hit": 3.0, "C++ hit": 1.1, "C++ fallback": 1.25}
"""For the geometric mean over the calls."""


@pytest.fixture(scope="module")
def microseconds(tmp_path_factory, request):
    environment = stand_in.build(tmp_path_factory.mktemp("stand_in"))
    measured = json.loads(stand_in.run_python(environment, "-m", "benchmark.host_time"))
    plugins = request.config.pluginmanager
    with plugins.get_plugin("capturemanager").global_and_fixture_disabled():
        print("\nMicroseconds a call on the stand-in for CUDA, and times native:")
        for name, sides in measured.items():
            cells = (f"{side} {time:5.1f} ({time / sides['native']:.2f})" for side, time in sides.items())
            print(f"{name:10}", *cells, sep="  ")
    return measured


@pytest.mark.parametrize("side", MOST_TIMES_NATIVE)
def test_a_small_call_costs_the_host_no_more_than_its_target(side, microseconds):
    if side.startswith("C++") and (problem := extension.problem()):
        (pytest.fail if extension.is_asked_for() else pytest.skip)(problem)
    ratios = {name: round(sides[side] / sides["native"], 2) for name, sides in microseconds.items()}
    assert statistics.geometric_mean(ratios.values()) <= MOST_TIMES_NATIVE[side], ratios
