"""When replay starts, and how it is asked for."""

import pytest
import torch

import flag_gems
from flag_gems.fusion.replay import pace, small_layers, state
from flag_gems.fusion.replay.recorder import CudaRecorder
from flag_gems.runtime import policy
from tests.harness import interpreter_only


@pytest.mark.parametrize("are_replayed", [True, False])
def test_small_layers_are_taken_after_a_while_and_kept_only_if_they_replay(are_replayed, monkeypatch):
    monkeypatch.setattr(policy, "SECONDS_BEFORE_SMALL_LAYERS", 3)
    layers, taken = small_layers.SmallLayers(), []
    for second in range(40):
        monkeypatch.setattr(small_layers.time, "monotonic", lambda second=second: second)
        taken.append(layers.take())
        layers.replays += are_replayed and second > 12
    monkeypatch.undo()
    assert taken == [False] * 3 + [True] * 20 + [are_replayed] * 17


def test_a_verdict_on_one_size_holds_for_those_beyond_it(recorder, monkeypatch):
    timed = pace.Pace()
    for size, device_seconds in [(1000, 1.05)] * 2 + [(8000, 3.0)] * 6:
        monkeypatch.setattr(recorder, "timed", lambda _, call, x=device_seconds: (call(), lambda: (1.0, x)))
        assert timed.why_not(size) == pace.MEASURING
        timed.run(size, torch.device("cpu"), lambda: None)
    verdicts = [timed.why_not(size) for size in (8000, 9999, 3000, 1000, 10)]
    assert verdicts == [pace.DEVICE_BOUND, pace.DEVICE_BOUND, pace.MEASURING, None, None]


@interpreter_only
def test_asking_for_it_with_no_cuda_device_warns_and_runs_eagerly(monkeypatch):
    monkeypatch.setattr(state, "recorder", CudaRecorder)
    with pytest.warns(UserWarning, match="turns off replay: CUDA graphs need an NVIDIA device"):
        flag_gems.enable(replay=True)
    assert not state.is_on


def test_a_value_that_is_no_flag_is_refused():
    with pytest.raises(ValueError, match="replay is 'yes'; it must be None, True or False"):
        flag_gems.enable(replay="yes")
