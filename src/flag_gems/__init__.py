"""Triton kernels under an unchanged PyTorch script: call `flag_gems.enable()`.

Names load on first use, so importing this package needs neither torch nor a device.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_NAMES = {
    "dispatch.activation": (
        "all_registered_keys",
        "all_registered_ops",
        "disable",
        "only_enable",
        "use_gems",
    ),
    "dispatch.report": ("report",),
    "functional.attention": ("scaled_dot_product_attention",),
    "functional.attention_options": ("attention",),
    "functional.attention_varlen": ("flash_attn_varlen_func", "reshape_and_cache_flash"),
    "functional.gate": ("gelu_and_mul", "silu_and_mul"),
    "functional.gemm": ("addmm", "baddbmm", "bmm", "mm"),
    "functional.layer_norm": ("skip_layer_norm",),
    "functional.loss": ("cross_entropy_loss", "linear_cross_entropy"),
    "functional.moe": ("fused_experts_impl", "topk_softmax"),
    "functional.norm": ("fused_add_rms_norm", "rms_norm"),
    "functional.pointwise": ("pointwise",),
    "functional.programmable_gemm": ("gemm",),
    "functional.quantized": ("fp8_linear", "int8_linear", "quantize", "quantized_mm"),
    "functional.rope": ("apply_rotary_pos_emb",),
    "functional.sparse": ("linear_2_4", "pack_2_4", "prune_2_4", "unpack_2_4"),
    "fusion.patch": ("patch",),
    "runtime.calls": ("FallbackError",),
    "runtime.stats": ("reset_stats", "stats"),
    "toolkit.tune.entry": ("enable", "tune"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_SUBMODULES = ("authoring", "fused", "modules", "ops", "testing")
_BACKEND_FIELDS = {"device": "device", "vendor_name": "vendor"}

__all__ = sorted([*_HOMES, *_SUBMODULES, *_BACKEND_FIELDS])


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'flag_gems' has no attribute {name!r}")
    backends = importlib.import_module("flag_gems.backends")
    backends.require_stack()
    if name in _BACKEND_FIELDS:
        return getattr(backends.active_backend(), _BACKEND_FIELDS[name])
    if name in _SUBMODULES:
        return importlib.import_module(f"flag_gems.{name}")
    globals()[name] = getattr(importlib.import_module(f"flag_gems.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
