import json

import pytest

from flag_gems.backends import named_target
from flag_gems.cli.main import main
from flag_gems.toolkit.roofline.listing import listing
from flag_gems.toolkit.roofline.steps import BATCH, LENGTH, decoding, training

H100 = named_target("sm_90")


def launches_per_layer(target):
    one, two = (
        sum(call.launches for call in training(target, layers, update=False).calls) for layers in (1, 2)
    )
    return two - one


def test_a_layer_makes_at_most_half_of_pytorchs_calls():
    assert 21 < launches_per_layer(H100) <= launches_per_layer(None) / 2


def test_decoding_reads_each_weight_about_once():
    products = [line for line in listing(decoding(H100, layers=1), H100) if line.op == "mm"]
    weights = 2 * 2048 * (128256 + 3 * 8192 + 2 * 2048 + 2 * 512)
    assert weights < sum(line.moved_bytes for line in products) < 1.05 * weights
    assert {line.bound for line in products} == {"memory"}


@pytest.mark.slow
def test_the_1b_step_peaks_at_no_more_than_six_tenths_of_pytorchs_memory(capsys):
    assert main(["audit", "--target=sm_90", "--roofline=training", "--json"]) == 0
    report, parameters = json.loads(capsys.readouterr().out), 1.236e9
    ours, stock = (report["totals"][side]["peak_bytes"] for side in ("flag_gems", "PyTorch"))
    assert 3 * 2 * parameters < ours <= 0.6 * stock
    products = sum(line["flops"] for line in report["lines"] if "attention" not in line["op"])
    assert products == pytest.approx(6 * parameters * BATCH * LENGTH, rel=0.01)
