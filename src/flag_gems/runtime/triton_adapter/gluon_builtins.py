"""What Gluon 3.6 has no public name for. `gluon.py` checks that the private ones are there."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import _unwrap_if_constexpr, builtin


@builtin
def named_barrier(action: Any, number: Any, threads: Any, _semantic: Any = None) -> None:
    """`bar.sync` or `bar.arrive` across partitions. Triton itself takes the numbers up to 1 + its workers."""
    action, number, threads = map(_unwrap_if_constexpr, (action, number, threads))
    text = f"bar.{action} {number}, {threads}; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(text, "=r,~{memory}", [], gl.int32, False, 1, _semantic=_semantic)


@builtin
def tma_add(descriptor: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
    """Starts adding a tile of shared memory into global memory. `tma.store_wait` waits for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, coordinates, tile.handle)


@builtin
def reinterpret(tiles: Any, shape: Any, _semantic: Any = None) -> Any:
    """The same bytes of shared memory, in another shape."""
    return tiles._reinterpret(tiles.dtype, shape, tiles.layout, _semantic=_semantic)
