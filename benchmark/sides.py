"""The ways to run a job: stock PyTorch, flag_gems, and each peer with its best options.

A side has a process to itself, so it may patch whatever it likes and never undo it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import flag_gems
from benchmark.jobs import Job
from benchmark.run_file import OURS, STOCK


def _nothing(*_: Any) -> None:
    pass


@dataclass(frozen=True)
class Side:
    title: str
    """Its name in the results. Each of ours begins with "flag_gems"."""
    start: Callable[[], None] = _nothing
    """Once, as at the top of a script."""
    before_model: Callable[[Job], None] = _nothing
    before_job: Callable[[Job, Any], None] = _nothing
    """Given the model, which earlier jobs may have used."""
    before_step: Callable[[], None] = _nothing
    serves: Callable[[Job], bool] = lambda job: True
    packed_attention: bool = False
    """Whether packed documents go to FlashAttention's packed kernel, in place of SDPA with a mask."""
    starts_gradually: bool = False
    """Whether it needs more steps than the others to reach its speed."""
    generate_options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        return self.title.startswith(OURS)

    @property
    def is_peer(self) -> bool:
        return not self.is_ours and self.title != STOCK


def apply_liger(job: Job, **kernels: bool) -> None:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    MODEL_TYPE_TO_APPLY_LIGER_FN[job.family](**kernels)


_apply_ligers_loss = functools.partial(apply_liger, rope=False, rms_norm=False, swiglu=False)


def _compile_layers(job: Job, model: Any, **options: Any) -> None:
    torch.compiler.reset()  # Or an earlier job's shapes would make this one's dynamic.
    torch._dynamo.config.recompile_limit = 64
    if not job.new_tokens:  # With a static cache, `generate` compiles the whole model itself.
        for layer in model.get_decoder().layers:
            layer.compile(**options)


SIDES = {
    "stock": Side(STOCK),
    "ours": Side(OURS, start=flag_gems.enable, starts_gradually=True),
    "eager": Side(f"{OURS}, replay=False", start=functools.partial(flag_gems.enable, replay=False)),
    "triton": Side(
        f"{OURS}, policy=triton",
        # Our generators would draw other weights than the other sides have.
        start=functools.partial(flag_gems.enable, policy="triton", unused=["normal_", "uniform_"]),
    ),
    "liger": Side("Liger", before_model=apply_liger, packed_attention=True),
    "compiled": Side(
        "torch.compile",
        before_model=_apply_ligers_loss,
        before_job=_compile_layers,
        serves=lambda job: not job.new_tokens,
        packed_attention=True,
    ),
    "graphs": Side(
        "torch.compile, CUDA graphs",
        before_model=_apply_ligers_loss,
        before_job=functools.partial(_compile_layers, mode="reduce-overhead"),
        before_step=torch.compiler.cudagraph_mark_step_begin,
        packed_attention=True,
        generate_options={"cache_implementation": "static"},
    ),
}
ALWAYS = ("stock", "ours")
"""Every figure is a ratio within one run, and every result is checked against stock's."""
