"""What a chip can do. Planners ask this, never which vendor made it."""

from dataclasses import dataclass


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
    """Whether host tensor descriptors map to a copy engine (TMA)."""
    tiles: str
    """The tile tables to start from: hopper, ampere, compact, cube or interpreter."""
    math_library: str
    """The module that holds the chip's `libdevice` functions."""
    device_name: str | None = None
    """What a live device calls itself: "NVIDIA H200". Tuning tables are kept by it."""
    needs_evidence: bool = False
    """As the live device's backend says."""
