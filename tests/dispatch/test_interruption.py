"""Ctrl-C at any line of `enable()` or `disable()` leaves nothing that `disable()` cannot remove."""

import contextlib
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import _CheckpointFrame

import flag_gems
from flag_gems.runtime.calls import logger

PACKAGE = str(Path(flag_gems.__file__).parent)
OPS = ["mm", "rms_norm", "attention"]


def footprint():
    tables = [torch._C._dispatch_dump(f"aten::{name}") for name in ("mm", "mm.out", "rms_norm")]
    hooks = list(logger.handlers), list(sys.meta_path), "recompute_fn" in vars(_CheckpointFrame)
    return tables, hooks, torch.compiler.config.cache_key_tag


def is_interrupted(call, line):
    """At the `line`th that it runs of the modules that change the process."""
    lines = itertools.count()

    def trace(frame, event, argument):
        name = frame.f_code.co_filename
        if not (name.startswith(f"{PACKAGE}/dispatch") or name.endswith("torch/library.py")):
            return None
        # Those two only read the request.
        if name.endswith("selection.py") or frame.f_code.co_name.startswith("<"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
            return False
        return True
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("interrupted", ["enable", "disable"])
def test_no_interrupt_leaves_a_kernel_behind(interrupted, tmp_path):
    def enable():
        flag_gems.only_enable(include=OPS, record=True, path=tmp_path / "log", models=False)

    before, x = footprint(), torch.ones(2, 2, device=flag_gems.device)
    for line in itertools.count():
        if interrupted == "disable":
            enable()
        if not is_interrupted(enable if interrupted == "enable" else flag_gems.disable, line):
            break
        if line % 25 == 0:  # What is said to be enabled is.
            flag_gems.reset_stats()
            x @ x
            assert flag_gems.stats()["mm"].triton == ("mm" in flag_gems.all_registered_ops())
        flag_gems.disable()
        assert footprint() == before, line
    assert line > 50
