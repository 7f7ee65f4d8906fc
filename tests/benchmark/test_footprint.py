import pytest

from benchmark.footprint import calls_per_layer, training_step


def test_a_layer_makes_at_most_half_of_pytorchs_calls():
    assert 21 < calls_per_layer(enabled=True) <= calls_per_layer(enabled=False) / 2


@pytest.mark.slow
def test_the_1b_step_peaks_at_no_more_than_six_tenths_of_pytorchs_memory():
    state = 3 * 2 * 1.2e9  # The parameters and AdamW's two moments.
    assert state < training_step(enabled=True).peak <= 0.6 * training_step(enabled=False).peak
