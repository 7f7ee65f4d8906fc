"""What is known of transformers' loop of greedy and sampled generation, and a way into its steps."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from flag_gems.backends import active_backend
from flag_gems.fusion import bypass, swaps
from flag_gems.fusion.transformers import adapter, cache
from flag_gems.fusion.vetting import is_within
from flag_gems.runtime.tracing import are_ordinary

_TENSORS = ("input_ids", "position_ids", "attention_mask")
_ATTENTION = ("sdpa", "eager")


def install(sample: swaps.Run) -> None:
    if (owner := adapter.generation()) and (swap := swaps.swap_of(owner, adapter.SAMPLE, lambda: sample)):
        swap.install()


@contextlib.contextmanager
def stepping_by(model: nn.Module, step: Callable[..., Any]) -> Iterator[None]:
    """The loop looks up `model.__call__` for the steps after the prompt's. `model(...)` never does."""
    thread = threading.get_ident()

    def call(**inputs: Any) -> Any:
        return step(**inputs) if threading.get_ident() == thread else model(**inputs)

    vars(model)["__call__"] = call
    try:
        yield
    finally:
        del vars(model)["__call__"]


class Request:
    """The arguments of one run of the loop."""

    def __init__(self, loop: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> None:
        given = inspect.signature(loop).bind(model, *args, **kwargs).arguments
        self._model, self._config, self.cache = model, given["generation_config"], cache.find((), kwargs)
        prompt = given["input_ids"].shape[1]
        self.most_steps: int = self._config.max_length - prompt
        helpers = [*given["logits_processor"], *given["stopping_criteria"], given.get("streamer")]
        self.runs_scripts_code = not all(
            x is None or is_within(type(x).__module__, ("transformers",)) for x in helpers
        )
        """Between two steps."""
        stops = {type(x).__name__ for x in given["stopping_criteria"]} - {"MaxLengthCriteria"}
        held_back = (self._config.min_length or 0) - prompt if stops == {"EosTokenCriteria"} else 0
        self.fewest_steps: int = held_back if stops else self.most_steps
        self.returns_cache = bool(self._config.return_dict_in_generate)

    def why_not(self) -> str | None:
        """Why its steps cannot be replayed, as far as is known before the first."""
        model = self._model
        if adapter.is_given_by_the_script(self.cache):
            return "it is given a cache"
        if self.cache is None:
            return "it uses no cache"
        if model.config.is_encoder_decoder or not adapter.takes_a_static_cache(model):
            return "its model does not take a static cache"
        if adapter.attention_of(model) not in _ATTENTION:
            return f"its attention is {adapter.attention_of(model)}"
        if self._config.output_attentions or self._config.output_hidden_states:
            return "it returns attentions or hidden states"
        if not adapter.makes_its_steps_as_usual(model):
            return "its model prepares each step's inputs in its own way"
        return bypass.why_not_anywhere()


def why_not_static(inputs: dict[str, Any], dynamic: Any) -> str | None:
    """Why a step's inputs cannot be copied into buffers of fixed size."""
    if not cache.is_appended_to(dynamic):
        return "its cache is not a plain one of keys and values"
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    others = (name for name, x in inputs.items() if not (x is dynamic or isinstance(x, Tensor | int | None)))
    if name := next(others, None) or next((name for name in tensors if name not in _TENSORS), None):
        return f"each step is given {name}"
    ids, mask = tensors.get("input_ids"), tensors.get("attention_mask")
    if ids is None or ids.device.type != active_backend().device or not are_ordinary(tensors.values()):
        return f"its tokens are not plain tensors on {active_backend().device}"
    if any(x.device != ids.device for layer in dynamic.layers for x in (layer.keys, layer.values)):
        return "its model is on several devices"
    is_one_token = ids.shape[1:] == tensors.get("position_ids", ids).shape[1:] == (1,)
    is_aligned = mask is None or mask.shape == (len(ids), dynamic.get_seq_length() + 1)
    return None if is_one_token and is_aligned else "its steps are not one token after a 2-D mask"
