"""A seeded slice of the sweep. `python -m tests.opinfo` runs it all."""

import pytest

from tests.opinfo.exemptions import is_exempt
from tests.opinfo.sweep import FAMILIES, Sweep


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_match_pytorch_and_run_on_triton(family):
    tally = Sweep(FAMILIES[family], most=1).run()
    assert not tally.mismatches
    assert [key for key in tally.declined if not is_exempt(*key)] == []
    assert tally.on_triton > tally.valid / 2
