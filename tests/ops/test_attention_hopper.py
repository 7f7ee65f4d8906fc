"""Which calls get attention's Hopper form, from plans alone. tests/device/ checks its values."""

from dataclasses import replace

import pytest
import torch
import triton

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.attention import hopper
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.triton_adapter import gluon
from flag_gems.runtime.tuning_table import Entry
from tests.harness import DEVICE, Tensors, running_as

HOPPER = Conditions(named_target("sm_90"))
FORCED = replace(HOPPER, forced={"specialised": True})
TAKEN = [
    ("attention", "head 128 grouped"),
    ("attention", "head 64 length 1024 full"),
    ("programmable_attention", "mistral window"),
    ("programmable_attention", "llama 8 documents"),
    ("varlen_attention", "packed head 128"),
]
LEFT = [
    ("attention", "head 96 causal", "heads of 64 or 128"),
    ("attention", "deepseek", "heads of 64 or 128"),
    ("attention", "head 128 boolean mask", "no option"),
    ("attention", "decoding", "too few"),
    ("programmable_attention", "gemma 2 window cap", "no option"),
    ("programmable_attention", "gpt-oss window sinks", "no option"),
    ("varlen_attention", "paged decoding batch", "no option"),
]


pytestmark = pytest.mark.usefixtures("planning_gluon")
WHAT_DIFFERS = gluon._what_differs.__wrapped__


def plan(op, label, conditions=HOPPER, dtype=torch.bfloat16):
    (case,) = (case for case in OPS[op].cases(dtype) if case.label == label)
    return make_plan(OPS[op], case.args, {}, conditions)


def is_specialised(planned):
    return any(launch.kernel.fn.__name__.startswith("hopper_") for launch in planned.launches)


def is_offered(planned):
    return any(variant.specialised for variant in planned.choice.candidates())


@pytest.mark.parametrize(("op", "label"), TAKEN)
def test_both_passes_offer_it_but_only_forward_under_deterministic_algorithms(op, label):
    for name in (op, f"{op}_backward"):
        assert is_offered(plan(name, label)) and is_specialised(plan(name, label, FORCED))
    strict = replace(HOPPER, deterministic=True)
    backward = plan(f"{op}_backward", label, strict)
    assert is_offered(plan(op, label, strict)) and not (is_specialised(backward) or is_offered(backward))


def test_it_is_the_default_only_where_it_was_timed_ahead():
    passes = [(op + suffix, label) for op, label in TAKEN for suffix in ("", "_backward")]
    assert [each for each in passes if is_specialised(plan(*each))] == [
        ("attention", "head 128 grouped"),
        ("attention_backward", "head 128 grouped"),
        ("programmable_attention", "mistral window"),
    ]


@pytest.mark.parametrize(("op", "label", "reason"), LEFT)
def test_other_calls_keep_their_kernels_and_forcing_says_why(op, label, reason):
    assert not (is_specialised(planned := plan(op, label)) or is_offered(planned))
    with pytest.raises(Decline, match=reason):
        plan(op, label, FORCED)


def test_a_paged_prompt_is_offered_it_only_on_a_packed_copy():
    planned = plan("varlen_attention", "paged prompt")
    (offered,) = (variant for variant in planned.choice.candidates() if variant.specialised)
    assert offered.copies_pages and not is_specialised(planned)
    with pytest.raises(Decline, match="no option"):
        plan("varlen_attention", "paged prompt", FORCED)
    launches = plan("varlen_attention", "paged prompt", replace(HOPPER, forced=vars(offered))).launches
    assert launches[-1].arguments["k"].tensor.slot == launches[1].arguments["packed_k"].slot
    assert launches[-1].kernel.fn.__name__ == "hopper_attention"


@pytest.mark.parametrize(
    "conditions",
    [
        Conditions(named_target("sm_100")),
        Conditions(named_target("sm_80")),
        replace(HOPPER, device=torch.device("cpu")),
    ],
    ids=["Blackwell", "Ampere", "interpreter"],
)
def test_it_runs_on_nothing_else(conditions):
    assert not (is_specialised(planned := plan(*TAKEN[0], conditions)) or is_offered(planned))


@pytest.mark.parametrize("version", ["3.5.1", "3.6.1", "3.9.0"])
def test_a_triton_that_no_gpu_has_checked_gets_the_other_kernels(version, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    assert not (is_specialised(planned := plan(*TAKEN[0])) or is_offered(planned))


def test_so_does_a_gluon_that_lacks_a_name(monkeypatch):
    monkeypatch.setattr(gluon, "_NEEDED", ("triton.experimental.gluon.language:no_such_name",))
    monkeypatch.setattr(gluon, "_what_differs", WHAT_DIFFERS)
    assert not is_specialised(plan(*TAKEN[0]))
    with pytest.raises(Decline, match="Gluon differs"):
        plan(*TAKEN[0], FORCED)


def test_a_forced_tile_or_an_older_tables_means_the_other_kernels():
    assert not is_specialised(plan(*TAKEN[0], replace(HOPPER, forced={"walked": 64})))
    older = Entry({"owned": 128, "walked": 128, "stages": 2, "warps": 4, "tma": True}, 1, 1)
    assert not older.match(plan(*TAKEN[0]).choice.candidates()).specialised


def test_each_call_zeroes_a_counter_of_its_own():
    zeroing, attending = (planned := plan(*TAKEN[0])).launches
    counter = attending.arguments["counter"]
    assert counter in planned.buffers
    assert counter.slot in [getattr(value, "slot", None) for value in zeroing.arguments.values()]


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_packed_functions_own_flag_reaches_the_backward_plan(deterministic, monkeypatch):
    asked = []
    monkeypatch.setattr(hopper, "why_not", lambda ctx, call, *_, **__: asked.append(call) or "it is watched")
    q, starts = Tensors()(5, 1, 16, grad=True), torch.tensor([0, 5], device=DEVICE)
    with running_as(ops=("attention",)):
        out = flag_gems.flash_attn_varlen_func(q, q, q, 5, starts, 5, starts, deterministic=deterministic)
        out.backward(out.detach())
    assert asked[-1].deterministic == deterministic


def test_that_flag_rules_it_out():
    (case, _) = OPS["varlen_attention_backward"].cases(torch.bfloat16)
    assert not is_offered(make_plan(OPS["varlen_attention_backward"], (*case.args, True), {}, HOPPER))
