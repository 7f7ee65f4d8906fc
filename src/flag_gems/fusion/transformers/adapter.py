"""The names of transformers' that it does not promise to keep. A missing one turns its feature off."""

import inspect
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from flag_gems.fusion import bypass, swaps
from flag_gems.runtime import calls


def _find(feature: str, module: str, *names: str) -> list[Any] | None:
    """None, and no news, while that module is not imported."""
    if (home := sys.modules.get(module)) is None:
        return None
    found = []
    for name in names:
        try:
            found.append(operator.attrgetter(name)(home))
        except AttributeError:
            return _turn_off(feature, f"has no {module}.{name}")
    return found


def _turn_off(feature: str, fault: str) -> Any:
    calls.turn_off(feature, f"transformers {sys.modules['transformers'].__version__} {fault}")


def is_function(function: Any, *names: str) -> bool:
    """By dotted name, under no decorator but transformers' own."""
    if not (inspect.isfunction(function) and bypass.is_of_a_library(function)):
        return False
    return f"{function.__module__}.{function.__name__}" in names


# Models and their losses.

LOSSES = tuple(f"transformers.loss.loss_utils.For{task}LMLoss" for task in ("Causal", "Masked"))


def model_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


# Attention and its masks.

_ATTENTION = "attention by the rule of transformers' masks"
MASKING = "transformers.masking_utils"
SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
SDPA_MASK, EAGER_MASK = f"{MASKING}.sdpa_mask", f"{MASKING}.eager_mask"
_CAUSAL = "causal_mask_function"
_FACTORIES = {
    "window": ("sliding_window_overlay", "sliding_window"),
    "packed": ("packed_sequence_mask_function", "packed_sequence_mask"),
    "all": ("and_masks", "mask_functions"),
    "remapped": ("remap_positions_for_packed_sequence", "mask_function"),
}
"""What makes each kind of rule, and the variable that the rule closes over. Old releases lack the last."""
MASK_RULES = tuple(f"{MASKING}.{name}" for name in (_CAUSAL, *(name for name, _ in _FACTORIES.values())))


class Attention(NamedTuple):
    interface: Any
    """The class whose `get_interface` gives a layer its attention function."""
    mask_builders: dict[str, Callable[..., Any]]


def attention() -> Attention | None:
    rules = [_CAUSAL, *(_FACTORIES[kind][0] for kind in ("window", "packed", "all"))]
    interface = ("AttentionInterface", "AttentionInterface.get_interface")
    models = _find(_ATTENTION, "transformers.modeling_utils", *interface)
    masks = models and _find(_ATTENTION, MASKING, "AttentionMaskInterface._global_mapping", *rules)
    return Attention(models[0], masks[0]) if models and masks else None


def is_causal(rule: Any) -> bool:
    return is_function(rule, f"{MASKING}.{_CAUSAL}")


def argument_of(rule: Any, kind: str) -> Any:
    """What the rule's factory was given, if it is a rule of that kind."""
    factory, variable = _FACTORIES[kind]
    code = getattr(rule, "__code__", None)
    maker = getattr(getattr(sys.modules[MASKING], factory, None), "__code__", None)
    if code is None or maker is None or not any(code is made for made in maker.co_consts):
        return None
    cells = dict(zip(code.co_freevars, rule.__closure__ or (), strict=True))
    return cells[variable].cell_contents if variable in cells else None


# Caches.


def class_of_new_layers(cache: Any) -> Any:
    """What a `DynamicCache` makes for a layer that it has not met."""
    if hasattr(cache, name := "layer_class_to_replicate"):
        return getattr(cache, name)
    return _turn_off("the capture of layers that extend their cache", f"has no DynamicCache.{name}")


# Mixtures of experts.

_EXPERTS = "fused experts"
_MOE = "transformers.integrations.moe"
_GROUPED = "grouped_mm_experts_forward"
_PLAIN_EXPERTS = {"has_gate": True, "has_bias": False, "has_post_expert_norm": False}


class Experts(NamedTuple):
    places: tuple[tuple[Any, str], ...]
    """Where layers find the function that runs them by grouped matmuls."""
    forward: Callable[..., Tensor]
    gate: Callable[..., Tensor]
    """activation(gate) * up."""


class _Entries:
    """A dict, as an object whose attributes can be swapped."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


_tables: dict[int, _Entries] = {}


def is_experts(module: nn.Module) -> bool:
    return "has_gate" in vars(module) and "is_transposed" in vars(module)


def experts() -> Experts | None:
    found = _find(_EXPERTS, _MOE, "ExpertsInterface._global_mapping", _GROUPED, "_default_apply_gate")
    if found is None:
        return None
    entries, forward, gate = found[0], swaps.original(found[1]), found[2]
    if not is_function(forward, f"{_MOE}.{_GROUPED}"):
        return None  # It is the script's own.
    chains = [names for x in (forward, gate) for _, names in bypass.attribute_chains(x.__code__)]
    known = vars(plain_experts(gate, Tensor(), Tensor(), abs, False, False))
    if unknown := sorted({names[1] for names in chains if names[0] == "self"} - known.keys()):
        return _turn_off(_EXPERTS, f"gives its experts options that we do not know: {', '.join(unknown)}")
    table = _tables.setdefault(id(entries), _Entries(entries))
    return Experts(((table, "grouped_mm"), (sys.modules[_MOE], _GROUPED)), forward, gate)


def are_plain_experts(layer: Any, gate: Callable[..., Tensor]) -> bool:
    """Whether the layer is that gate between two matmuls, and no more."""
    if any(getattr(layer, name, value) != value for name, value in _PLAIN_EXPERTS.items()):
        return False
    own_gate = swaps.original(getattr(type(layer), "_apply_gate", None))
    return own_gate is gate and "_apply_gate" not in layer.__dict__


def is_expert_parallel(layer: Any) -> bool:
    return getattr(layer, "_is_expert_parallel", False)


def plain_experts(
    gate: Any, w1: Tensor, w2: Tensor, activation: Callable[..., Any], transposed: bool, parallel: bool
) -> Any:
    """All that `Experts.forward` reads of a layer for which `are_plain_experts` holds."""
    return types.SimpleNamespace(
        **_PLAIN_EXPERTS,
        **dict.fromkeys(["up_proj", "up_proj_bias", "gate_up_proj_bias", "down_proj_bias"]),
        _apply_post_expert_norm=None,
        _apply_gate=types.MethodType(gate, types.SimpleNamespace(act_fn=activation)),
        _is_expert_parallel=parallel,
        act_fn=activation,
        gate_up_proj=w1,
        down_proj=w2,
        is_transposed=transposed,
        num_experts=w1.shape[0],
    )


# Generation.

_DECODING = "replay in generate()"
SAMPLE = "_sample"
_MAKE_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def generation() -> Any:
    """The class whose method `SAMPLE` is the loop of greedy and sampled generation."""
    methods = (f"GenerationMixin.{name}" for name in (SAMPLE, *_MAKE_STEPS))
    found = _find(_DECODING, "transformers.generation.utils", "GenerationMixin", *methods)
    return found and found[0]


def makes_its_steps_as_usual(model: nn.Module) -> bool:
    """Another way might read the cache, which a replayed step leaves behind. PEFT wraps the usual one."""
    own = getattr(vars(model).get(_MAKE_STEPS[0]), "__module__", "peft.").startswith("peft.")
    usual = all(
        is_function(getattr(type(model), x), f"transformers.generation.utils.{x}") for x in _MAKE_STEPS
    )
    return own and usual


def takes_a_static_cache(model: nn.Module) -> bool:
    return getattr(model, "_can_compile_fullgraph", False)


def is_given_by_the_script(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def attention_of(model: Any) -> str | None:
    return getattr(model.config, "_attn_implementation", None)
