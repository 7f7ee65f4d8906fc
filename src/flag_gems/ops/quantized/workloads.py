"""8-bit matmuls at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.ops.quantized.scalings import scale_order, scale_shape
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Llama-3-8B's up projection in 8 bits. `dtype` is that of whatever is not quantised.

dense = TensorSpec.dense
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _sizes(tiny: bool) -> tuple[int, int, int]:
    return (80, 512, 144) if tiny else (4096, 4096, 14336)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _operands(
    sizes: tuple[int, int, int], scalings: tuple[str, str], dtypes: tuple[torch.dtype, ...] = (_E4M3, _E4M3)
) -> tuple[TensorSpec, ...]:
    m, k, n = sizes
    left, right = (
        dense(scale_shape(scaling, lines, k), torch.float32, scale_order(scaling))
        for scaling, lines in zip(scalings, (m, n), strict=True)
    )
    return dense((m, k), dtypes[0]), dense((k, n), dtypes[1], (1, 0)), left, right.transpose(0, 1)


def _bias(dtype: torch.dtype, length: int) -> TensorSpec | None:
    return None if dtype == torch.float32 else dense((length,), dtype)


def quantize(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    x = dense(_sizes(tiny)[:2], dtype)
    yield Case("INT8 rows", (x, torch.int8, "row"))
    for scaling in ("tensor", "group", "block"):
        yield Case(f"E4M3 {scaling}", (x, _E4M3, scaling))
    yield Case("E5M2 columns", (x.transpose(0, 1), _E5M2, "row"))


def scaled_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    m, k, n = _sizes(tiny)
    for label, rows, scalings, fast in (
        ("tensor scales, fast", m, ("tensor", "tensor"), True),
        ("row scales", m, ("row", "row"), False),
        ("row scales, 16 rows", 16, ("row", "row"), True),
        ("block scales", m, ("group", "block"), False),
    ):
        bias = _bias(dtype, n) if scalings[0] == "tensor" else None
        yield Case(
            f"{label} to {_name(dtype)}", (*_operands((rows, k, n), scalings), bias, None, dtype, fast)
        )


def scaled_mm_v2(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    a, b, left, right = _operands(_sizes(tiny), ("tensor", "tensor"))
    args = (a, b, [left], [0], [0], [right], [0], [0], _bias(dtype, b.shape[1]), dtype, [1, 0], True)
    yield Case(f"tensor scales, fast to {_name(dtype)}", args)


def quantized_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    m, k, n = _sizes(tiny)
    integers = _operands((m, k, n), ("row", "row"), (torch.int8, torch.int8))
    yield Case(f"INT8 rows to {_name(dtype)}", (*integers, dense((n,), dtype), dtype, False))
    gradient = _operands((n, m, k), ("group", "group"), (_E5M2, _E4M3))
    yield Case(f"weight gradient in groups to {_name(dtype)}", (*gradient, None, dtype, False))


def row_scaled_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """With a LoRA adapter of rank 16, or with those of q, k and v."""
    m, width, inner = _sizes(tiny)
    half = torch.bfloat16 if dtype == torch.float32 else dtype
    for label, k, n, rank, addend in (
        ("up forward", width, inner, 16, None),
        ("down with a residual", inner, width, 16, dense((m, width), half)),
    ):
        adapter = dense((m, rank), half), dense((rank, n), half, (1, 0))
        yield Case(label, (*_operands((m, k, n), ("row", "row")), addend, *adapter, half, True))
    gradient = (*_operands((m, width, width), ("row", "row"))[:3], None)
    yield Case(
        "q input gradient", (*gradient, None, dense((m, 48), half), dense((48, width), half), half, True)
    )
    yield Case("added input gradient", (*gradient, dense((m, width), half), None, None, half, True))


def int_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("up", _operands(_sizes(tiny), ("row", "row"), (torch.int8, torch.int8))[:2])


def weight_int8pack_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    _, k, n = _sizes(tiny)
    yield Case("up 16 rows", (dense((16, k), dtype), dense((n, k), torch.int8), dense((n,), dtype)))


def int8_linear(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    m, k, n = _sizes(tiny)
    for rows in (1, m):
        weight, scale = dense((n, k), torch.int8), dense((n, 1), torch.float32)
        yield Case(f"up {rows} rows", (dense((rows, k), dtype), weight, scale, None))
