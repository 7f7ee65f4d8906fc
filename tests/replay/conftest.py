import pytest

from flag_gems.fusion.replay import layers, state
from flag_gems.fusion.replay.recorder import CudaRecorder
from flag_gems.runtime import policy
from tests.harness import INTERPRETED
from tests.replay.tape import TapeRecorder


class UntimedCudaRecorder(CudaRecorder):
    """Other tests share the device, so its clock and its free memory say nothing of this one."""

    free = device_seconds = 1.0
    timed, free_share = vars(TapeRecorder)["timed"], vars(TapeRecorder)["free_share"]


@pytest.fixture(autouse=True)
def recorder(monkeypatch):
    """On a device these tests run real CUDA graphs."""
    monkeypatch.setattr(state, "recorder", TapeRecorder if INTERPRETED else UntimedCudaRecorder)
    monkeypatch.setattr(state, "patience", 2)
    monkeypatch.setattr(layers, "_paces", {})
    monkeypatch.setattr(policy, "SECONDS_BEFORE_SMALL_LAYERS", 0)
    return state.recorder
