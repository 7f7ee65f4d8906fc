"""Run on the stand-in for a driver: a few calls, then what they launched and what Triton had to compile."""

import json
import sys

import torch
import torch.nn.functional as F
from triton.compiler.compiler import ASTSource

import flag_gems
from tests.launch.stand_in import recording

compiled, make_ir = [], ASTSource.make_ir


def noting(source, *args, **kwargs):
    """Every compilation starts here."""
    compiled.append(source.name)
    return make_ir(source, *args, **kwargs)


ASTSource.make_ir = noting
flag_gems.enable(policy="triton")
with recording() as launches:
    for name in sys.argv[1:]:
        x = torch.empty(512, 1024, device="cuda", dtype=getattr(torch, name.removeprefix("step ")))
        if name.startswith("step "):
            F.rms_norm(x @ x.T, [512]).mul_(0.5)
        else:
            F.silu(x)
print(json.dumps({"launched": [launch.kernel for launch in launches], "compiled": compiled}))
