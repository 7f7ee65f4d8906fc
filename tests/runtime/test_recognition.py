"""A call that guards recognise must be one that has the same plan."""

import itertools
import random

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import engine
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.recognition import recogniser
from flag_gems.runtime.signature import call_key
from flag_gems.templates.forms import form
from tests.harness import Tensors, running_as

ADD = form(OPS["add"], "add.out")
POOL, OTHER = torch.zeros(64), torch.zeros(64)
SQUARE = POOL[:16].view(4, 4)
TENSORS = [
    *(SQUARE, SQUARE.T, POOL[1:17].view(4, 4), POOL[16:32].view(4, 4), OTHER[:16].view(4, 4)),
    *(torch.zeros(4, 4), torch.zeros(4, 4), torch.zeros(4, 4).half(), torch.zeros(0), torch.zeros(4, 1)),
    *(torch.zeros(4, 4)._neg_view(), torch.zeros(4, 4, device="meta"), torch.zeros(4, 4).to_sparse()),
]
NUMBERS = [0, 1, 2, 3, True, 1.0, 0.0, -0.0, 0.5, 0.25, 1e30, float("inf"), float("nan"), None, [1], [True]]


@pytest.mark.parametrize("op", [ADD, form(OPS["sum"], "sum.IntList_out")], ids=["scalars", "constants"])
def test_what_is_recognised_has_the_same_key_and_its_own_slots(op):
    chance, recognised = random.Random(0), 0

    def parts(call):
        return call_key(op, call[:2], {"alpha": call[2], "out": call[3]})

    for _ in range(1500):
        call = [chance.choice(each) for each in (TENSORS[:-1], TENSORS[:-1] + NUMBERS, NUMBERS, TENSORS[:-1])]
        if not (recognise := recogniser(op, call[:2], {"alpha": call[2], "out": call[3]}, {})):
            continue
        for _ in range(10):
            other, place = call.copy(), chance.randrange(4)
            other[place] = chance.choice(NUMBERS if place == 2 else TENSORS + NUMBERS)
            if slots := recognise(other[:2], {"alpha": other[2], "out": other[3]}):
                recognised += 1
                key, wanted = parts(other)
                assert list(map(id, slots)) == list(map(id, wanted))
                # Inputs that share a storage add a part to the key, which places only what is written.
                assert all(a == b for a, b in zip(key, parts(call)[0], strict=False))
                assert not any(
                    torch._C._is_alias_of(other[3], x) for x in slots[:-1] if is_other(x, other[3])
                )
    assert recognised > 300


def is_other(value, written):
    return isinstance(value, torch.Tensor) and value is not written


def test_a_repeated_call_builds_no_key_and_still_follows_torchs_settings(monkeypatch):
    a = Tensors()(16, 16)
    with running_as("sm_90") as witness:
        a @ a, a @ a
        with monkeypatch.context() as patches:
            patches.setattr(engine, "call_key", None)
            a @ a
        torch.set_float32_matmul_precision("high")
        try:
            a @ a
        finally:
            torch.set_float32_matmul_precision("highest")
    assert [launch.arguments["PRECISION"] for launch in witness.launches] == ["ieee"] * 3 + ["tf32"]


def test_tf32_changes_no_plan_that_has_no_fp32_tensor():
    """So its guards need not read that setting."""

    def launches(op, case, tf32):
        try:
            plan = make_plan(op, case.args, case.kwargs, Conditions(named_target("sm_90"), tf32))
        except Decline as decline:
            return str(decline)
        return [(x.kernel, x.programs, x.arguments.get("PRECISION"), x.options) for x in plan.launches]

    for op in OPS.values():
        for case in itertools.islice(op.cases(torch.bfloat16), 2):
            if "float32" not in case.dtypes:
                assert launches(op, case, True) == launches(op, case, False), (op.name, case.label)
