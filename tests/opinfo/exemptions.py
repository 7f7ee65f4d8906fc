"""The valid OpInfo samples that we leave to PyTorch, by op and by the reason that `report()` gives.

They count against the share that runs on Triton.
"""

import fnmatch

EXEMPTIONS = {
    ("*", "no kernel for complex*"): "Triton has no complex types",
    ("*", "a scalar is complex"): "Triton has no complex types",
    ("attention", "no kernel for float64"): "Its tiles are built for the matrix units",
    ("rms_norm", "no kernel for float64"): "Its statistics are fp32",
    ("arange", "an int64 range has fractional bounds"): "PyTorch's versions differ in the length",
}

NO_CPU_KERNEL = [f"{op}.{form}" for op in ("mm", "bmm", "addmm") for form in ("dtype", "dtype_out")]
"""With nothing to compare them with here, tests/ops/test_gemm.py compares them with fp64."""

IGNORES_STRIDES_OF_OUT = ["avg_pool3d.out"]
"""PyTorch's CPU kernel writes a strided `out=` as if it were contiguous, so it is given none."""


def is_exempt(op, reason):
    return any(fnmatch.fnmatchcase(op, name) and fnmatch.fnmatchcase(reason, why) for name, why in EXEMPTIONS)
