"""Says in a user's terms why Dynamo could not trace a layer."""

import os
import re

from flag_gems.fusion.transformers import cache

_CAUSES = {
    r"data.dependent|Tensor\.item|tolist|dynamic shape op": "it reads a tensor's values on the host",
    r"logging|logger|`print`|warnings": "it logs or prints",
    r"(compiler|_dynamo)\.disable|graph_break\(": "it calls code that is excluded from torch.compile",
    r"marked as skipped|C/C\+\+ extension": "it calls a function that cannot be traced",
    r"Observed exception|fake tensors": "it raises an error when traced",
}
"""By a pattern in the first two lines of the error."""


def why_untraceable(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    found = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, " ".join(lines[:2]), re.I))
    cause = next(found, f"it uses Python that cannot be traced ({lines[0][:80]})")
    frames = getattr(error, "real_stack", None) or ()
    if any(x.filename == cache.__file__ for x in frames):  # Our blank cache stops the trace.
        return cache.UNFIT
    return f"{cause}, at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else cause
