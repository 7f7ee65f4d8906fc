"""What the CUDA driver must be told to launch a compiled kernel, for launchers other than Triton's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from packaging.version import Version

from flag_gems.runtime.triton_adapter.parameters import TensorMap

# Each needs a launch attribute, or parameters that only Triton's launcher can supply.
_SPECIAL = ("launch_pdl", "launch_cooperative_grid", "profile_scratch_size", "instrumentation_mode")
_MOST_ORDINARY_SHARED_MEMORY = 228 * 1024
_SMALL_TENSOR = 128 * 1024


@dataclass(frozen=True)
class LoadedKernel:
    name: str
    folder: str
    function: int
    warps: int
    shared_memory: int
    scratch: int
    """Bytes of global memory for each program."""


def plain_kernel(compiled: Any) -> LoadedKernel | None:
    """None unless a grid, a block and its parameters are all that the kernel needs."""
    metadata = compiled.metadata
    special = any(getattr(metadata, name, None) for name in _SPECIAL)
    if special or getattr(metadata, "num_ctas", 1) != 1 or metadata.shared > _MOST_ORDINARY_SHARED_MEMORY:
        return None
    files = getattr(compiled, "metadata_group", {}).values()
    return LoadedKernel(
        name=compiled.name,
        folder=next((str(Path(file).parent) for file in files), ""),
        function=compiled.function,
        warps=metadata.num_warps,
        shared_memory=metadata.shared,
        scratch=getattr(metadata, "global_scratch_size", 0),
    )


def map_layout(tensor_map: TensorMap) -> tuple[int, int, list[int], list[int], list[int], bool]:
    """The element type, swizzle, shape, strides and box, innermost first; and whether Triton would mend
    the map, as it does a small tensor's from 3.7.1 on."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    tensor, metadata = tensor_map.spec.tensor, tensor_map.metadata
    size = metadata["elem_size"]
    small = (tensor.span - 1) * size + 1 < _SMALL_TENSOR
    return (
        TMA_DTYPE_DEVICE_TO_HOST[metadata["elem_type"]],
        metadata["swizzle"],
        list(reversed(tensor.shape)),
        [stride * size for stride in reversed(tensor.strides[:-1])],
        list(reversed(metadata["block_size"])),
        small and Version(triton.__version__).release >= (3, 7, 1),
    )
