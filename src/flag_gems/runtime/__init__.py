"""Plans, their executors, and the record of what ran."""

import importlib
from typing import Any

from flag_gems.absent import refuse_name
from flag_gems.backends import require_stack

require_stack()

_FACTS = {"device": "DeviceDetector", "torch_device_fn": "gen_torch_device_object"}


def __getattr__(name: str) -> Any:
    if name != "backend" and name not in _FACTS:
        refuse_name(__name__, name)
    backend = importlib.import_module(f"{__name__}.backend")
    return getattr(backend, _FACTS[name])() if name in _FACTS else backend
