"""GEMS_VENDOR: the user's word on which backend to use."""

import os
from dataclasses import dataclass

from flag_gems.backends.backend import Backend
from flag_gems.backends.catalog import catalog
from flag_gems.backends.errors import DetectionError
from flag_gems.backends.section import not_among


@dataclass(frozen=True)
class Override:
    setting: str
    backends: list[Backend]
    """All of the named vendor's, or the one named in full."""


def override() -> Override | None:
    for variable in ("GEMS_VENDOR", "FLAGGEMS_VENDOR"):
        if value := os.environ.get(variable, "").strip().lower():
            known = catalog().backends
            backends = [known[value]] if value in known else catalog().of_vendor(value)
            if not backends:
                vendors = dict.fromkeys(backend.vendor for backend in known.values())
                raise DetectionError(f"{variable}={value} names no vendor; {not_among(value, vendors)}")
            return Override(f"{variable}={value}", backends)
    return None
