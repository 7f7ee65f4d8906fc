import gc

import pytest
import torch

from tests.device.scenario import HAS_DEVICE, TINY


@pytest.fixture(autouse=True)
def _on_a_device():
    if not (HAS_DEVICE or TINY):
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    yield
    # Other processes share the device.
    gc.collect()
    torch.cuda.empty_cache()
