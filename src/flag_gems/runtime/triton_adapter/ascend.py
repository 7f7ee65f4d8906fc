"""Runs triton-ascend as far as it goes with no NPU and no CANN."""

import contextlib
import io
from typing import Any
from unittest import mock

import triton

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter import language_lock
from flag_gems.runtime.triton_adapter.compiler import compile_offline


class _Lowered(BaseException):
    """Leaves Triton's pipeline, past its handlers, before it records a kernel with no binary in its cache."""


def lower_to_linalg(launch: Launch, target: Target) -> str:
    """The IR that triton-ascend would hand to the vendor's `bishengir-compile`."""
    backend = triton.backends.backends["ascend"].compiler
    add_stages = backend.add_stages

    def leave(linalg: str, metadata: Any) -> None:
        raise _Lowered(linalg)

    def add_stages_up_to_binary(self: Any, stages: dict[str, Any], options: Any) -> None:
        add_stages(self, stages, options)
        stages["npubin"] = leave

    with (
        language_lock,
        mock.patch.object(backend, "add_stages", add_stages_up_to_binary),
        contextlib.redirect_stdout(io.StringIO()),  # It prints advice about `num_warps` for every kernel.
    ):
        try:
            return compile_offline(launch, target).asm["ttadapter"]
        except _Lowered as lowered:
            return lowered.args[0]
