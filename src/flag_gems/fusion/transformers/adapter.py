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
from flag_gems.runtime.tracing import constant_when_traced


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


class _Entries:
    """A dict, as an object whose attributes can be swapped."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


_tables: dict[int, _Entries] = {}


def _table_of(entries: dict[str, Any]) -> _Entries:
    return _tables.setdefault(id(entries), _Entries(entries))


# Models and their losses.

LOSSES = tuple(f"transformers.loss.loss_utils.For{task}LMLoss" for task in ("Causal", "Masked"))


def model_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def predicts_the_next_token(model: Any) -> bool:
    """So that a label belongs to the position before it. That is so of the models that can generate."""
    return hasattr(model, "generate") and not getattr(model.config, "is_encoder_decoder", False)


_PEFT_HEADS = (
    "peft.utils.other.ModulesToSaveWrapper",
    "peft.utils.other.TrainableTokensWrapper",
    "peft.tuners.trainable_tokens.layer.TrainableTokensLayer",
    "peft.tuners.lora.layer.Linear",
)
_TENSOR_PARALLEL = ("transformers.distributed.tensor_parallel", "torch.distributed.tensor.")


def is_peft_head(module: nn.Module) -> bool:
    """Whether it is a wrapper of PEFT's that only chooses, scales and adds linear layers' results."""
    kind = type(module)
    if f"{kind.__module__}.{kind.__name__}" not in _PEFT_HEADS or vars(module).get("lora_variant"):
        return False
    return _home(swaps.original(kind.forward)).startswith("peft.")


def has_only_placing_wrappers(module: nn.Module) -> bool:
    """Whether its `forward` is its class's, under none but accelerate's and tensor parallelism's wrappers."""
    forward = module.forward
    if _home(forward) == "accelerate.hooks":
        hook = vars(module).get("_hf_hook")
        if any(type(x).__module__ != "accelerate.hooks" for x in (hook, *getattr(hook, "hooks", ()))):
            return False
        forward = module._old_forward  # type: ignore[assignment]
    if _home(forward).startswith(_TENSOR_PARALLEL):
        wrapped = inspect.getclosurevars(forward).nonlocals
        if not type(wrapped.get("self")).__module__.startswith(_TENSOR_PARALLEL):
            return False
        forward = wrapped.get("original_forward")  # type: ignore[assignment]
    return swaps.original(getattr(forward, "__func__", None)) is swaps.original(type(module).forward)


def is_tensor_parallel_hook(hook: Any) -> bool:
    """Whether it is the forward hook of one of PyTorch's parallel styles, which only redistributes."""
    if not (inspect.isfunction(hook) and _home(hook).startswith(_TENSOR_PARALLEL)):
        return False
    return _home(inspect.getclosurevars(hook).nonlocals.get("output_fn")).startswith(_TENSOR_PARALLEL)


def _home(function: Any) -> str:
    """A wrapper copies `__module__`, but not `__globals__`."""
    return getattr(getattr(function, "func", function), "__globals__", {}).get("__name__", "")


# Attention and its masks.

_ATTENTION = "attention by the rule of transformers' masks"
MASKING = "transformers.masking_utils"
SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
SDPA_MASK, EAGER_MASK = f"{MASKING}.sdpa_mask", f"{MASKING}.eager_mask"
_CAUSAL, _BIDIRECTIONAL = "causal_mask_function", "bidirectional_mask_function"
_FACTORIES = {
    "window": ("sliding_window_overlay", "sliding_window"),
    "two-sided window": ("sliding_window_bidirectional_overlay", "sliding_window"),
    "packed": ("packed_sequence_mask_function", "packed_sequence_mask"),
    "all": ("and_masks", "mask_functions"),
    "remapped": ("remap_positions_for_packed_sequence", "mask_function"),
}
"""What makes each kind of rule, and the variable that the rule closes over. Old releases lack the last."""
MASK_RULES = tuple(
    f"{MASKING}.{name}" for name in (_CAUSAL, _BIDIRECTIONAL, *(name for name, _ in _FACTORIES.values()))
)


class Attention(NamedTuple):
    interface: Any
    """The class whose `get_interface` gives a layer its attention function."""
    mask_builders: Any
    """Each is an attribute."""


def attention() -> Attention | None:
    rules = [_CAUSAL, *(_FACTORIES[kind][0] for kind in ("window", "packed", "all"))]
    interface = ("AttentionInterface", "AttentionInterface.get_interface")
    models = _find(_ATTENTION, "transformers.modeling_utils", *interface)
    masks = models and _find(_ATTENTION, MASKING, "AttentionMaskInterface._global_mapping", *rules)
    return Attention(models[0], _table_of(masks[0])) if models and masks else None


def is_causal(rule: Any) -> bool:
    return is_function(rule, f"{MASKING}.{_CAUSAL}")


def is_bidirectional(rule: Any) -> bool:
    return is_function(rule, f"{MASKING}.{_BIDIRECTIONAL}")


def argument_of(rule: Any, kind: str) -> Any:
    """What the rule's factory was given, if it is a rule of that kind."""
    factory, variable = _FACTORIES[kind]
    code = getattr(rule, "__code__", None)
    maker = getattr(getattr(sys.modules[MASKING], factory, None), "__code__", None)
    if code is None or maker is None or not any(code is made for made in maker.co_consts):
        return None
    return _closed_over(rule, variable)


def _closed_over(function: Any, variable: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[variable].cell_contents if variable in cells else None


# Outputs that are recorded by hooks, such as hidden states.

_RECORDING = "transformers.utils.output_capturing"
ROUTER_LOGITS, HIDDEN_STATES = "router_logits", "hidden_states"


def recorded_by(hook: Any) -> tuple[str, int] | None:
    """If the hook is such a one: the output's name, and its place among the module's results."""
    if not (inspect.isfunction(hook) and _home(hook) == _RECORDING):
        return None
    name, place = _closed_over(hook, "key"), _closed_over(hook, "index")
    return (name, place) if type(name) is str and type(place) is int else None


def recorded_outputs() -> dict[str, list[Any]] | None:
    """What the running model has recorded so far, of each output that it was asked for."""
    if _RECORDING not in sys.modules:
        return {}
    if (found := _find("the skipping of padding", _RECORDING, "_active_collector.get")) is None:
        return None
    return {name: x for name, x in (found[0]() or {}).items() if not name.startswith("_")}


def mask_of_router_loss(frame: types.FrameType) -> Any:
    """If the frame is of a model's load-balancing loss, the mask by which that weighs the tokens."""
    is_loss = frame.f_code.co_name == "load_balancing_loss_func"
    is_stock = frame.f_globals.get("__name__", "").startswith("transformers.models.")
    return frame.f_locals.get("attention_mask") if is_loss and is_stock else None


def is_of_a_model_library(kind: Any) -> bool:
    """Whether the class's `forward` is a library's, which does no more with a tensor than compute on it."""
    libraries = ("transformers.", "torch.nn.", "peft.", "bitsandbytes.", "kernels.", "flag_gems.")
    return _home(inspect.unwrap(kind.forward)).startswith(libraries)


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
_GATED_EXPERTS = {"has_gate": True, "has_post_expert_norm": False}
_AUTO = "auto_experts_forward"


class ClampedGate(NamedTuple):
    """gpt-oss's: gate * sigmoid(slope * gate) * (up + 1), of clamped halves."""

    module: str
    is_interleaved: bool
    slope: str
    limit: str
    """The names of the layer's attributes."""


CLAMPED_GATES = {
    "GptOssExperts": ClampedGate("gpt_oss", True, "alpha", "limit"),
    "OpenAIPrivacyFilterExperts": ClampedGate("openai_privacy_filter", False, "alpha", "limit"),
    "MiniMaxM3VLExperts": ClampedGate("minimax_m3_vl", False, "swiglu_alpha", "swiglu_limit"),
}


class Experts(NamedTuple):
    places: tuple[tuple[Any, str], ...]
    """Where layers find the function that runs them by grouped matmuls."""
    forward: Callable[..., Tensor]
    gate: Callable[..., Tensor]
    """activation(gate) * up."""
    chooser: tuple[Any, str] | None
    """The place of the function that picks that one or another by the call's size. Old releases lack it."""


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
    known = vars(plain_experts(gate, {}, Tensor(), Tensor(), None, None, False, False)) | {"act_fn": None}
    if unknown := sorted({names[1] for names in chains if names[0] == "self"} - known.keys()):
        return _turn_off(_EXPERTS, f"gives its experts options that we do not know: {', '.join(unknown)}")
    table = _table_of(entries)
    chooser = (table, "auto") if is_function(swaps.original(entries.get("auto")), f"{_MOE}.{_AUTO}") else None
    return Experts(((table, "grouped_mm"), (sys.modules[_MOE], _GROUPED)), forward, gate, chooser)


def why_not_grouped(layer: Any) -> str | None:
    name = getattr(getattr(layer, "config", None), "_experts_implementation", None)
    return None if name in ("auto", "grouped_mm") else f"experts_implementation is {name!r}; use 'grouped_mm'"


def gate_of(layer: Any) -> Callable[..., Tensor] | None:
    """The method between its two matmuls, if it does no more than those three."""
    if any(getattr(layer, name, value) != value for name, value in _GATED_EXPERTS.items()):
        return None
    return (
        None if "_apply_gate" in layer.__dict__ else swaps.original(getattr(type(layer), "_apply_gate", None))
    )


def clamped_gate(name: str) -> Any:
    family = CLAMPED_GATES[name].module
    kind = getattr(sys.modules.get(f"transformers.models.{family}.modeling_{family}"), name, None)
    return swaps.original(getattr(kind, "_apply_gate", None))


@constant_when_traced
def name_of_clamped_gate(gate: Any) -> str | None:
    """None too if a release has changed what it calls."""
    name = getattr(gate, "__qualname__", "").partition(".")[0]
    if not (name in CLAMPED_GATES and gate is clamped_gate(name) and bypass.is_of_a_library(gate)):
        return None
    known = CLAMPED_GATES[name]
    names = {"clamp", "torch", "sigmoid", known.slope, known.limit, *["chunk"] * (not known.is_interleaved)}
    return name if names == set(gate.__code__.co_names) else None


def biases_of(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    return (layer.gate_up_proj_bias, layer.down_proj_bias) if layer.has_bias else (None, None)


def is_expert_parallel(layer: Any) -> bool:
    return getattr(layer, "_is_expert_parallel", False)


def plain_experts(
    gate: Any,
    of_gate: dict[str, Any],
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    transposed: bool,
    parallel: bool,
) -> Any:
    """All that `Experts.forward` reads of a layer with this gate, which reads the attributes `of_gate`."""
    return types.SimpleNamespace(
        **_GATED_EXPERTS,
        **dict.fromkeys(["up_proj", "up_proj_bias"]),
        _apply_post_expert_norm=None,
        _apply_gate=types.MethodType(gate, types.SimpleNamespace(**of_gate)),
        _is_expert_parallel=parallel,
        has_bias=b1 is not None,
        gate_up_proj=w1,
        gate_up_proj_bias=b1,
        down_proj=w2,
        down_proj_bias=b2,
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


def is_idle_hook(hook: Any) -> bool:
    """A library's forward hook that changes no value, and keeps none unless hidden states are asked for.

    One stays on the embedding of each checkpointed PEFT model, and one on each layer once asked for them.
    """
    if not inspect.isfunction(hook):
        return False
    home = hook.__globals__.get("__name__", "")
    if home == "transformers.utils.output_capturing":
        return hook.__name__ == "output_capturing_hook"
    return home.startswith(("transformers.", "peft.", "trl.")) and hook.__code__.co_names == (
        "requires_grad_",
    )


_WRAPPERS = {
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
    ("trl.trainer.utils", "_fused_forward"): "original_forward",
}
"""By module and name, each with the variable that holds what it wraps."""
SET_BY_TRAINERS = ("_require_grads_hook", "_require_grads_hooks", "_gradient_checkpointing_func")
"""Attributes that GRPO replaces around each generation, and that no step of it reads."""


def has_a_trainers_forward(model: Any) -> bool:
    """Its class's own, under wrappers that in a step of generation at most cast."""
    function = vars(model).get("forward")
    while inspect.isfunction(function := getattr(function, "__func__", function)):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        variable = _WRAPPERS.get((function.__globals__.get("__name__", ""), function.__code__.co_name))
        if variable not in cells:
            break
        inner = cells[variable].cell_contents
        function = getattr(inner, "model_forward", inner)
    return swaps.original(function) is swaps.original(type(model).forward)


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
