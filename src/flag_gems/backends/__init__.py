"""backends.yaml as typed records, and detection. Nothing here imports torch until a call needs it."""

from flag_gems.backends.backend import Backend
from flag_gems.backends.catalog import named_target, target_names
from flag_gems.backends.detection import active_backend
from flag_gems.backends.devices import device_module, device_target
from flag_gems.backends.errors import ConfigError, DetectionError
from flag_gems.backends.stack import require_stack
from flag_gems.backends.target import Target
from flag_gems.backends.yaml_file import read_yaml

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
