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
from flag_gems.dispatch import patch_set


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


def convert_to_float8(model: Any, recipe: str) -> None:
    """torchao's, on the layers that `precision="fp8"` takes: no adapter, and not the output layer."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(
        model.get_decoder().layers,
        module_filter_fn=lambda layer, name: type(layer) is torch.nn.Linear and "lora_" not in name,
        config=Float8LinearConfig.from_recipe_name(recipe),
    )


def _torchao(recipe: str) -> Side:
    def before_job(job: Job, model: Any) -> None:
        convert_to_float8(model, recipe)
        _compile_layers(job, model)

    return Side(
        f"torch.compile, torchao's {recipe} float8",
        before_model=_apply_ligers_loss,
        before_job=before_job,
        serves=lambda job: job.precision == "fp8",
    )


def _ours(title: str, starts_gradually: bool = False, **options: Any) -> Side:
    def before_job(job: Job, model: Any) -> None:
        if job.precision != patch_set.current.precision:
            flag_gems.enable(**options, precision=job.precision)

    start = functools.partial(flag_gems.enable, **options)
    return Side(title, start, before_job=before_job, starts_gradually=starts_gradually)


SIDES = {
    "stock": Side(STOCK),
    "ours": _ours(OURS, starts_gradually=True),
    "eager": _ours(f"{OURS}, replay=False", replay=False),
    # Our generators would draw other weights than the other sides have.
    "triton": _ours(f"{OURS}, policy=triton", policy="triton", unused=["normal_", "uniform_"]),
    "liger": Side(
        "Liger", before_model=apply_liger, serves=lambda job: not job.precision, packed_attention=True
    ),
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
    "torchao": _torchao("tensorwise"),
    "torchao_rowwise": _torchao("rowwise"),
}
ALWAYS = ("stock", "ours")
"""Every figure is a ratio within one run, and every result is checked against stock's."""
