"""The heuristics against an H100's clock.

Each line of h100-tuning.jsonl is one shape class of a `flaggems tune` run: the fastest variant and, if
that was another, the one that the heuristic chose then.
"""

import functools
import json
from pathlib import Path

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.tuning_table import Entry
from flag_gems.toolkit.tune.tasks import plan_of

ROWS = [json.loads(line) for line in Path(__file__).with_name("h100-tuning.jsonl").read_text().splitlines()]
NEAR = 1.03


@functools.cache
def cases(op):
    return {case.label: case for case in OPS[op].cases(torch.bfloat16)}


@functools.cache
def slowdowns():
    """By op and case, the heuristic's time over the best, or None if its variant's time was not kept."""
    found = {}
    for row in ROWS:
        op, label, timed = row["op"], row["case"], row["timed"]
        plain = {"specialised": False}  # That run had no Hopper form of attention.
        chosen = plan_of(Workload(OPS[op], cases(op)[label]), named_target("sm_90"), plain).choice.variant
        own = [each["microseconds"] for each in timed if Entry(each["variant"], 1, 1).match([chosen])]
        found[op, label] = own[0] / timed[0]["microseconds"] if own else None
    return found


def family(op):
    if "attention" in op:
        return "attention"
    variant = next(row["timed"][0]["variant"] for row in ROWS if row["op"] == op)
    return "matmul" if "block_m" in variant else "others"


@pytest.mark.parametrize(
    ("name", "classes", "best", "near"),
    [("attention", 73, 62, 64), ("matmul", 61, 40, 52), ("others", 49, 40, 46)],
)
def test_most_classes_get_the_fastest_variant_or_one_within_3_percent(name, classes, best, near):
    own = [slowdown for (op, _), slowdown in slowdowns().items() if family(op) == name]
    assert len(own) == classes
    assert own.count(1) >= best
    assert sum(slowdown <= NEAR for slowdown in own if slowdown) >= near


def test_no_class_gets_a_variant_that_was_timed_10_percent_slower():
    assert {key: slowdown for key, slowdown in slowdowns().items() if slowdown and slowdown > 1.1} == {}
