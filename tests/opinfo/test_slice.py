"""A seeded slice of the sweep. `python -m tests.opinfo` runs it all."""

import pytest

from flag_gems.ops.catalog import OPS
from tests.opinfo.exemptions import is_exempt
from tests.opinfo.sweep import FAMILIES, Sweep, ops_of


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_match_pytorch_and_run_on_triton(family, monkeypatch):
    monkeypatch.setenv("USE_C_EXTENSION", "0")  # What C++ replays is not checked.
    tally = Sweep(FAMILIES[family], most=1 if len(FAMILIES[family].opinfos) > 1 else 3).run()
    assert not tally.mismatches
    assert [key for key in tally.declined if not is_exempt(*key)] == []
    assert tally.on_triton > tally.valid / 2


def test_only_the_ops_that_have_tests_of_their_own_are_in_no_family():
    swept = {op for family in FAMILIES.values() for op in ops_of(family)}
    unswept = {op.planner.__module__ for op in OPS.values() if op.aten and op not in swept}
    assert {module.split(".")[2] for module in unswept} == {"quantized"}
