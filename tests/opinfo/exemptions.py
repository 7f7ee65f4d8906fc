"""The valid OpInfo samples that we leave to PyTorch, by op and by the reason that `report()` gives.

They count against the share that runs on Triton.
"""

import fnmatch

EXEMPTIONS = {
    ("*", "no kernel for complex*"): "Triton has no complex types",
    ("*", "a scalar is complex"): "Triton has no complex types",
    ("arange", "an int64 range has fractional bounds"): "PyTorch's versions differ in the length",
}


def is_exempt(op, reason):
    return any(fnmatch.fnmatchcase(op, name) and fnmatch.fnmatchcase(reason, why) for name, why in EXEMPTIONS)
