"""The device that this process measures on."""

import torch

from flag_gems.backends import Target, active_backend, device_module


def local_device() -> torch.device:
    backend = active_backend()
    if backend.interpreted:
        return torch.device("cpu")
    return torch.device(backend.device, device_module(backend).current_device())


def training_dtype(target: Target) -> torch.dtype:
    return torch.bfloat16 if "bfloat16" in target.dtypes else torch.float16
