"""backends.yaml as typed records, and detection. Nothing here imports torch until a call needs it."""

from flag_gems.backends.backend import Backend, Target, require_stack
from flag_gems.backends.catalog import named_target, target_names
from flag_gems.backends.detection import active_backend, device_module, device_target
from flag_gems.backends.files import ConfigError, DetectionError, read_yaml

__all__ = [
    "Backend",
    "ConfigError",
    "DetectionError",
    "Target",
    "active_backend",
    "device_module",
    "device_target",
    "named_target",
    "read_yaml",
    "require_stack",
    "target_names",
]
