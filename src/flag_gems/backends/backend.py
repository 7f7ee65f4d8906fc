"""One entry of backends.yaml: a vendor's software stack and how to install and recognise it."""

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

DEFAULT_INDEX = "pypi"
"""The index name that needs no URL: whichever index uv or pip is set up to use."""

COMPILERS = ("flagtree", "triton")
"""In order of preference."""

VERIFICATION = {
    "hardware": "on hardware",
    "interpreter": "runs in the interpreter",
    "compiled": "compiled only",
    "configuration": "configuration only",
}


@dataclass(frozen=True)
class Package:
    requirement: str
    index: str
    """A key of the backend's `indexes`, or `DEFAULT_INDEX`."""

    @property
    def name(self) -> str:
        return canonicalize_name(Requirement(self.requirement).name)

    @property
    def from_default_index(self) -> bool:
        return self.index == DEFAULT_INDEX

    @property
    def is_library(self) -> bool:
        """Whether any build of a fitting version will do, as it will not for torch or a vendor's package."""
        return self.from_default_index and self.name != "torch"

    def accepts(self, version: str) -> bool:
        return Requirement(self.requirement).specifier.contains(version, prereleases=True)


@dataclass(frozen=True)
class Signs:
    """What gives a vendor away. The first three show in the Python stack, the others on the machine."""

    torch_attribute: str | None
    torch_version: str | None
    distribution: str | None
    command: tuple[str, ...]
    device_name: str | None


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    vendor: str
    hardware: str
    verified: str
    """A key of `VERIFICATION`."""
    device: str
    """The device type, which is also the name of its module in torch: "cuda"."""
    dispatch_key: str
    plugin: str | None
    """The module whose import adds the device to torch."""
    light_ops: bool
    """Whether `policy="auto"` registers ops that are cheaper than a call through Python."""
    needs_evidence: bool
    """Whether `policy="auto"` replaces one of PyTorch's kernels only where a table has ours ahead."""
    stock_triton: bool
    """False where Triton is a fork, whose private API may differ."""
    targets: tuple[str, ...]
    signs: Signs
    sdk_version: str | None
    """A pattern in the output of `signs.command` that tells this backend from the vendor's others."""
    visible_devices: tuple[str, ...]
    python: tuple[str, ...]
    cmake_backend: str | None
    indexes: Mapping[str, str]
    packages: tuple[Package, ...]
    compilers: Mapping[str, tuple[Package, ...]]
    """Each compiler's packages, in the order that they overwrite one another."""
    source: tuple[str, ...]
    variables: Mapping[str, str]
    prepend: Mapping[str, tuple[str, ...]]

    @property
    def interpreted(self) -> bool:
        return self.device == "cpu"

    def __repr__(self) -> str:
        return f"<Backend {self.name}>"
