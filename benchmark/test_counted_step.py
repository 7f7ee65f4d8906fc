"""A training step's launches and memory beside PyTorch's. It needs no GPU; `-s` shows the figures."""

import json

import pytest

from tests.launch import stand_in

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["llama", "smollm3", "gpt-fast"])
def test_a_step_takes_about_half_of_pytorchs_launches_and_bytes(family, tmp_path):
    sides = json.loads(stand_in.run_python(stand_in.build(tmp_path), "-m", "benchmark.counted_step", family))
    for side, counts in sides.items():
        print(f"\n{family}, {side}:", *(f"{name} {value:.2f};" for name, value in counts.items()), end="")
    ours, stock = sides["flag_gems"], sides["PyTorch"]
    assert ours["launches"] < (0.5 if family == "gpt-fast" else 0.55) * stock["launches"]
    assert ours["GiB allocated"] < 0.5 * stock["GiB allocated"]
