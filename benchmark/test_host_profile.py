"""The host's other costs, and its memory over a long run. It needs no GPU; `-s` shows the figures."""

import json

import pytest

from flag_gems.dispatch.cpp import extension
from tests.launch import stand_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("stand_in"))


def measured(environment, module, *arguments):
    return json.loads(stand_in.run_python(environment, "-m", f"benchmark.{module}", *arguments))


def with_layer(environment, layer):
    if layer == "C++" and (problem := extension.problem()):
        (pytest.fail if extension.is_asked_for() else pytest.skip)(problem)
    return environment | {extension.VARIABLE: str(int(layer == "C++"))}


@pytest.mark.parametrize("layer", ["Python", "C++"])
def test_the_default_policy_keeps_decoding_near_pytorchs_host_time(environment, layer):
    ratio = measured(with_layer(environment, layer), "host_profile", "decoding")
    print(f"\n{layer}: decoding takes {ratio:.3f} of PyTorch's host time", end="")
    assert ratio <= 1.02


def test_use_gems_can_go_around_single_ops(environment):
    seconds = measured(environment, "host_profile")
    for side, figures in seconds.items():
        print(f"\n{side}:", *(f"{name} {value * 1e3:.3f} ms;" for name, value in figures.items()), end="")
    assert max(figures.get("entering and leaving use_gems", 0) for figures in seconds.values()) <= 0.2e-3


def test_enabling_takes_under_a_second_and_a_warm_cache_shortens_the_first_step(environment, tmp_path):
    cold, warm = (measured(environment | {"TRITON_CACHE_DIR": str(tmp_path)}, "first_step") for _ in range(2))
    for label, figures in (("Cold cache", cold), ("Warm cache", warm)):
        print(f"\n{label}:", *(f"{name} {value:.2f} s;" for name, value in figures.items()), end="")
    assert warm["import and enable"] < 1
    assert warm["first step"] < cold["first step"] / 2


@pytest.mark.parametrize("layer", ["Python", "C++"])
def test_memory_stays_flat_over_100_000_new_shapes(environment, layer):
    readings = measured(with_layer(environment, layer), "endurance")
    print(
        f"\n{layer}, MiB after each 10,000 calls:", *(round(reading / 2**20) for reading in readings), end=""
    )
    # The caches are full by the third reading. After it, 100 bytes a call would show.
    assert readings[-1] - readings[2] < 7e6
