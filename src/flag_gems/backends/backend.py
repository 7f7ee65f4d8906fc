"""One entry of backends.yaml: a vendor's software stack and how to install and recognise it."""

import importlib.metadata
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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


# What a chip can do. Planners ask this, never which vendor made it.


@dataclass(frozen=True)
class Target:
    name: str
    """As in backends.yaml and `flaggems audit --target`: "sm_90", "gfx942", "interpreter"."""
    compiler: str | None
    """Triton's name for the code generator ("cuda", "hip", "npu"), where we can compile with no device."""
    arch: int | str | None
    """The architecture as that code generator names it."""
    warp_size: int
    processors: int
    """Multiprocessors or cores: how many programs it takes to occupy the chip."""
    shared_memory: int
    """Bytes of on-chip memory that one program may use."""
    max_programs: int
    """The largest grid."""
    max_block: int
    """The most elements that one program of a row-wise or pointwise kernel can hold."""
    dtypes: frozenset[str]
    """torch's names: "bfloat16"."""
    dot_precisions: frozenset[str]
    """What `tl.dot` accepts as `input_precision` for fp32."""
    descriptors: bool
    """Whether host tensor descriptors map to TMA."""
    tiles: str
    """The tile tables to start from: hopper, ampere, compact, cube or interpreter."""
    has_async_copy: bool
    """Whether a loop can load its next tiles into shared memory while it computes."""
    has_warpgroups: bool
    """Whether matmuls take their operands straight from shared memory."""
    has_tensor_memory: bool
    """Whether a matmul's sums lie outside the registers, as on Blackwell."""
    has_vector_buffer: bool
    """Whether a core runs one program at a time, and stages its tiles in a buffer that bounds them."""
    sizes_tiles_per_call: bool
    """Whether a new tile costs no compiling, while programs and idle lanes are dear."""
    broadcasts_addresses: bool
    """Whether the compiler takes broadcast pointers, and an address from a tensor of one element."""
    compiles_edge_loops: bool
    """Whether it compiles attention's backward with a second loop for a window's edges."""
    math_library: str
    """The module that holds the chip's `libdevice` functions."""
    device_name: str | None = None
    """What a live device calls itself: "NVIDIA H200". Tuning tables are kept by it."""
    needs_evidence: bool = False
    """As the live device's backend says."""

    @property
    def is_hopper(self) -> bool:
        """For what was timed on an H100, and holds for no other architecture."""
        return self.descriptors and self.has_warpgroups and not self.has_tensor_memory

    @property
    def has_threads(self) -> bool:
        """Whether a program is warps of threads, whose registers bound its tile, and many run on one core."""
        return not (self.has_vector_buffer or self.sizes_tiles_per_call)


def is_blackwell(arch: int | str | None) -> bool:
    """Or a later NVIDIA architecture."""
    return isinstance(arch, int) and arch >= 100


# A backend's summary, for `flaggems-setup --list` and the table in the docs.

HEADINGS = ("Backend", "Hardware", "Python", "Compilers", "C++", "Verified")


def as_row(backend: Backend) -> tuple[str, ...]:
    return (
        backend.name,
        backend.hardware,
        ", ".join(sorted(backend.python)),
        ", ".join(backend.compilers),
        backend.cmake_backend or "none",
        VERIFICATION[backend.verified],
    )


def as_record(backend: Backend) -> dict[str, Any]:
    return {
        "name": backend.name,
        "vendor": backend.vendor,
        "hardware": backend.hardware,
        "python": sorted(backend.python),
        "compilers": list(backend.compilers),
        "cmake_backend": backend.cmake_backend,
        "verified": backend.verified,
    }


# What is installed, learned without importing it.


def require_stack() -> None:
    missing = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
    if missing:
        raise ImportError(
            f"flag_gems needs {' and '.join(missing)}, in the build made for your hardware. "
            "Run `flaggems-setup` to detect and install it, or `flaggems-setup --list` to choose.",
            name=missing[0],
        )


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def closest_to_installed(backends: list[Backend]) -> Backend:
    """Of one vendor's backends, the one with the most packages installed as pinned; the first on a tie."""

    def fit(backend: Backend) -> int:
        versions = ((package, installed_version(package.name)) for package in backend.packages)
        return sum(version is not None and package.accepts(version) for package, version in versions)

    return max(backends, key=fit)
