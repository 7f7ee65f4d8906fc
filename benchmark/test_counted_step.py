"""A training step's launches and memory beside its rivals'. It needs no GPU; `-s` shows the figures."""

import json

import pytest

from flag_gems.backends.backend import installed_version
from tests.launch import stand_in

pytestmark = pytest.mark.slow

TARGETS = {"full": (740, 35, 16.5), "lora": (2300, 130, 48), "checkpointed": (2900, 200, 19.6)}
"""Launches, GiB allocated and peak GiB."""


@pytest.fixture(scope="module")
def count(tmp_path_factory):
    driver = stand_in.build(tmp_path_factory.mktemp("stand_in"))

    def counts(job, side):
        printed = stand_in.run_python(driver, "-m", "benchmark.counted_step", job, side)
        found = json.loads(printed.splitlines()[-1])
        print(f"\n{job}, {side}:", *(f"{name} {value:.1f};" for name, value in found.items()), end="")
        return list(found.values())

    return counts


@pytest.mark.parametrize("job", TARGETS)
def test_a_step_reaches_its_target(job, count):
    assert all(ours <= target for ours, target in zip(count(job, "flag_gems"), TARGETS[job], strict=True))


@pytest.mark.parametrize("job", [*TARGETS, "packed", "experts", "smollm3", "gpt-fast"])
def test_a_step_does_less_than_its_rivals(job, count):
    has_liger = installed_version("liger-kernel") and job != "gpt-fast"
    ours, stock, *liger = (
        count(job, side) for side in ("flag_gems", "PyTorch", "Liger")[: 3 if has_liger else 2]
    )
    assert ours[0] < 0.55 * stock[0] and ours[1] < 0.5 * stock[1]
    for rival in (stock, *liger):
        assert ours[0] < rival[0] and ours[2] < rival[2]
        # Liger overwrites its inputs, which allocates nothing, so in a dense step it allocates less.
        assert ours[1] < rival[1] or job in ("full", "smollm3")


@pytest.mark.parametrize("job", ["small", "decode"])
def test_replay_leaves_the_host_a_fifth_of_its_work(job, count):
    share, launches = count(job, "replay")
    assert share <= 0.2 and (job != "small" or launches < 300)


@pytest.mark.parametrize("job", ["full", "lora"])
def test_fp8_takes_no_more_memory_than_a_byte_for_each_frozen_weight(job, count):
    frozen_gib = {"full": 0, "lora": 6.5}[job]
    assert count(f"{job}_fp8", "flag_gems")[2] < count(job, "flag_gems")[2] + frozen_gib
