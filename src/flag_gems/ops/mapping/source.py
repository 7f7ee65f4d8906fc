"""Writes the kernel for one map. For `y = f(x, bias)` on a matrix, with unit steps folded in, it is:

def map_f(first_program, size0, size1, a0, a0_0, a1, a1_0, a2, ROWS, COLS, INDEX):
    program = (first_program + tl.program_id(0)).to(INDEX)
    ...
    i1 = ...  # (1, COLS)
    i0 = ...  # (ROWS, 1)
    r0 = function(tl.load(a1 + (i0 * a1_0 + i1), inside), tl.broadcast_to(tl.load(a2 + i1, in_cols), ...))
    tl.store(a0 + (i0 * a0_0 + i1), r0, inside)
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flag_gems.ops.mapping.operands import Addresses, As, Compact, Constant, Inside, Operand, Position, Table
from flag_gems.ops.mapping.tiles import Steps, Tiling
from flag_gems.ops.tile.dtypes import triton_dtype
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec


class KernelText:
    """Gathers a kernel's arguments while it spells the expressions that use them."""

    def __init__(self, ctx: Context, tiling: Tiling) -> None:
        self.arguments: dict[str, Any] = {}
        self.unspecialised = ["first_program"]
        self._constants: dict[str, Any] = {"ROWS": tiling.rows, "COLS": tiling.cols}
        self._ctx, self._tiling = ctx, tiling
        self._last = len(tiling.walk.shape) - 1
        self._row_dims = range(self._last - tiling.row_dims, self._last)
        self._tile = "(ROWS, COLS)" if tiling.row_dims else "(COLS,)"

    def write(self, name: str, outputs: Sequence[TensorSpec], operands: Sequence[Operand], index: Any) -> str:
        self._constants["INDEX"] = index
        lines = list(self._indices())
        count = self._tiling.walk.shape[-1]
        # Triton widens a masked access only if the bound is a multiple of 16, so whole blocks go unmasked.
        if not self._last and count % 16 and self._ctx.target.tiles not in ("interpreter", "cube"):
            lines += ["if (program + 1) * COLS <= size0:", *_indented(self._body(outputs, operands, False))]
            lines += ["else:", *_indented(self._body(outputs, operands, True))]
        else:
            lines += self._body(outputs, operands, True)
        parameters = [
            "first_program",
            *self.arguments,
            *(f"{name}: tl.constexpr" for name in self._constants),
        ]
        self.arguments |= self._constants
        return "\n".join([f"def map_{name}({', '.join(parameters)}):", *_indented(lines), ""])

    def _indices(self) -> Iterator[str]:
        tiling, last = self._tiling, self._last
        width = self._size(last, specialised=True)
        yield "program = (first_program + tl.program_id(0)).to(INDEX)"
        if not last:
            yield "i0 = program * COLS + tl.arange(0, COLS)"
            yield f"in_cols = i0 < {width}"
            yield "inside = in_cols"
            return
        self.arguments["rows"] = tiling.row_count
        self.unspecialised += [] if tiling.transposing else ["rows"]
        yield f"blocks = ({width} + (COLS - 1)) // COLS"
        yield f"i{last} = program % blocks * COLS + tl.arange(0, COLS)[None, :]"
        yield "row_block = program // blocks"
        if outer := range(self._row_dims[0]):
            yield "row_blocks = (rows + (ROWS - 1)) // ROWS"
            yield "outer = row_block // row_blocks"
            yield "row_block = row_block % row_blocks"
            yield from self._unflattened("outer", outer)
        yield "row = row_block * ROWS + tl.arange(0, ROWS)[:, None]"
        yield "in_rows = row < rows"
        yield from self._unflattened("row", self._row_dims)
        yield f"in_cols = i{last} < {width}"
        yield "inside = in_rows & in_cols"

    def _unflattened(self, flat: str, dims: range) -> Iterator[str]:
        for dim in reversed(dims[1:]):
            yield f"i{dim} = {flat} % {self._size(dim)}"
            yield f"{flat} = {flat} // size{dim}"
        yield f"i{dims[0]} = {flat}"

    def _size(self, dim: int, specialised: bool = False) -> str:
        self.arguments[name := f"size{dim}"] = self._tiling.walk.shape[dim]
        self.unspecialised += [] if specialised else [name]
        return name

    def _body(self, outputs: Sequence[TensorSpec], operands: Sequence[Operand], masked: bool) -> list[str]:
        walks = iter(self._tiling.walk.steps)
        stores = []
        for place, out in enumerate(outputs):
            pointers = self._spread(self._pointers(f"out{place}", out, next(walks)))
            value = f"cast(r{place}, tl.{triton_dtype(out.dtype).codegen_name()})"
            stores.append(f"tl.store({pointers}, {value}, {'inside' if masked else None})")
        values = [
            self._operand(f"a{place}", operand, walks, masked) for place, operand in enumerate(operands)
        ]
        results = ", ".join(f"r{place}" for place in range(len(outputs)))
        return [f"{results}{' = ' if results else ''}function({', '.join(values)})", *stores]

    def _operand(self, name: str, operand: Operand, walks: Iterator[Steps], masked: bool) -> str:
        match operand:
            case TensorSpec(dtype=dtype):
                return self._operand(name, As(operand, dtype), walks, masked)
            case As(value, dtype, through):
                if isinstance(value, TensorSpec) and not value.on_host:
                    text = _cast(self._load(name, value, next(walks), masked), value.dtype)
                    steps = [through, dtype]
                else:
                    self.arguments[name] = self._ctx.number(value, through or dtype)
                    self.unspecialised.append(name)
                    text, steps = _cast(name, through or dtype, "number"), [through and dtype]
                for step in dict.fromkeys(filter(None, steps)):
                    text = _cast(text, step)
                return self._spread(text)
            case Compact(tensor):
                if tensor.on_host:
                    return self._operand(name, tensor, walks, masked)
                return _cast(self._load(name, tensor, next(walks), masked, zeroed=True), tensor.dtype)
            case Position():
                return self._spread(self._offsets(name, next(walks)) or "tl.cast(0, INDEX)")
            case Addresses(tensor, _, start):
                # Ascend rejects a load through broadcast pointers, but takes a step that is 0 at run time.
                pointers = self._pointers(name, tensor, next(walks), self._ctx.target.tiles == "cube")
                if start:
                    self.arguments[f"{name}_start"] = start
                return self._spread(f"{pointers} + {name}_start" if start else pointers)
            case Inside():
                return "inside"
            case Table(tensor):
                self.arguments[name] = tensor
            case Constant(value):
                self._constants[name] = value
            case _:
                self.arguments[name] = operand
        return name

    def _spread(self, value: str) -> str:
        return f"tl.broadcast_to({value}, {self._tile})"

    def _offsets(self, name: str, steps: Steps, with_zeros: bool = False) -> str:
        terms = {dim: step for dim, step in enumerate(steps) if step or with_zeros}
        self.arguments |= {f"{name}_{dim}": step for dim, step in terms.items() if step != 1}
        return " + ".join(f"i{dim}" if step == 1 else f"i{dim} * {name}_{dim}" for dim, step in terms.items())

    def _pointers(self, name: str, tensor: TensorSpec, steps: Steps, with_zeros: bool = False) -> str:
        self.arguments[name] = tensor
        offsets = self._offsets(name, steps, with_zeros)
        return f"{name} + ({offsets})" if offsets else name

    def _load(self, name: str, tensor: TensorSpec, steps: Steps, masked: bool, zeroed: bool = False) -> str:
        """Only along the dimensions in which the tensor moves."""
        moves = any(steps[dim] for dim in self._row_dims), bool(steps[-1])
        mask = {(True, True): "inside", (True, False): "in_rows", (False, True): "in_cols"}.get(moves)
        guard = f"{mask}, other=0" if mask and zeroed else mask
        return f"tl.load({self._pointers(name, tensor, steps)}, {guard if masked else None})"


def _cast(value: str, dtype: torch.dtype, helper: str = "cast") -> str:
    return f"{helper}({value}, tl.{triton_dtype(dtype).codegen_name()})"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
