import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from tests.harness import Tensors

TOY_BACKEND = """
format: 1
backends:
  toy-sdk1:
    vendor: toy
    hardware: A device made by the tests
    python: "3.12"
    device: toy
    dispatch_key: PrivateUse1
    packages: {torch: pypi}
    compilers: {triton: {triton: pypi}}
"""


def test_a_vendor_added_in_yaml_alone_trains_on_its_own_device(tmp_path):
    (backends := tmp_path / "toy.yaml").write_text(TOY_BACKEND)
    variables = {"FLAGGEMS_BACKENDS_FILE": str(backends), "GEMS_VENDOR": "toy", "CUDA_VISIBLE_DEVICES": ""}
    script = Path(__file__).with_name("toy_device.py")
    finished = subprocess.run(
        [sys.executable, script], env=os.environ | variables, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr


def test_a_torch_without_get_kernel_keeps_its_own_kernels_and_says_so(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    x = Tensors()(4, 4)
    with pytest.warns(UserWarning, match="overrides other than attention and RMSNorm"):
        flag_gems.enable(policy="triton")
    x @ x, F.rms_norm(x, (4,)), F.rms_norm(x.double(), (4,)), flag_gems.mm(x, x)
    counts = {name: (record.triton, record.native) for name, record in flag_gems.stats().items()}
    assert counts == {"mm": (1, 0), "rms_norm": (1, 1)}
