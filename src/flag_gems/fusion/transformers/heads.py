"""Which output layers can postpone their logits, and how one is made to while its hooks still run."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flag_gems.fusion import bypass
from flag_gems.fusion.transformers import adapter

Path = list[tuple[str, nn.Module]]
"""From a child of the model down to its output layer."""

_ADAPTERS_PARTS = (nn.Linear, nn.Embedding, nn.Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict)


def path_to(model: nn.Module, head: nn.Module) -> Path:
    paths = [[named] for named in model.named_children()]
    for path in paths:
        if path[-1][1] is head:
            return path
        paths += [[*path, named] for named in path[-1][1].named_children()]
    return []


def is_plain(head: nn.Module) -> bool:
    return type(head) is nn.Linear and not bypass.why_watched(head)


def base_of(head: nn.Module) -> Any:
    return next((x for x in head.modules() if type(x) is nn.Linear), None)


def why_not(path: Path) -> str | None:
    """Why something between the matmul and the model's own `forward` needs the logits."""
    if not path:
        return "its output layer is not one of its modules"
    head = path[-1][1]
    if is_plain(head) and not any(bypass.why_watched(layer) for _, layer in path):
        return None
    if torch.compiler.is_compiling():
        return "under torch.compile, its output layer must be an nn.Linear with no hooks"
    if reason := bypass.why_not_anywhere():
        return reason
    for part in head.modules():
        is_known = type(part) in ((nn.Linear,) if part is head else _ADAPTERS_PARTS)
        # PEFT keeps some buffers in a module that is never called.
        if not (is_known or adapter.is_peft_head(part) or type(part).forward is nn.Module.forward):
            return f"its output layer is not nn.Linear, bare or with LoRA, but holds a {type(part).__name__}"
        if part is not head and (reason := "has hooks" if bypass.has_hooks(part) else _why_seen(part)):
            return f"a part of its output layer {reason}"
    if base_of(head) is None:
        return "its output layer holds no nn.Linear"
    return next((f"its {name} {reason}" for name, layer in path if (reason := _why_seen(layer))), None)


def _why_seen(module: nn.Module) -> str | None:
    """Why code that we do not know would be handed its result. A pre-hook is not."""
    if bypass.is_compiled(module):
        return "is compiled"
    # FSDP's hook also frees the weight, which the loss still needs.
    hooks = [x for x in module._forward_hooks.values() if not adapter.is_tensor_parallel_hook(x)]
    if hooks or module._backward_hooks or module._backward_pre_hooks:
        return "has a hook that is given the logits or their gradient; remove it to fuse the loss"
    if "forward" in vars(module) and not adapter.has_only_placing_wrappers(module):
        return "has a forward of its own"
    return None


class Projecting(TorchFunctionMode):
    """Lets an output layer's own code run, and hands its matmuls over the vocabulary to `linear`."""

    def __init__(self, linear: Callable[..., Any], classes: int) -> None:
        super().__init__()
        self._linear, self._classes = linear, classes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self._on_linear if function is F.linear else function
        return run(*args, **(kwargs or {}))

    def _on_linear(self, input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
        gives_logits = isinstance(input, Tensor) and weight.shape[:-1] == (self._classes,)
        return (self._linear if gives_logits else F.linear)(input, weight, bias)


class _TracedHead:
    def __init__(self, head: nn.Module, forward: Callable[[Tensor], Any]) -> None:
        self._head, self.forward = head, forward

    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def lend(model: nn.Module, head: nn.Module, forward: Callable[..., Any]) -> Callable[[], object]:
    """Gives the output layer another `forward`, and returns what undoes that."""
    if not torch.compiler.is_compiling():

        def lent(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs)

        attributes, own = vars(head), vars(head).get("forward")
        attributes["forward"], vars(lent)["is_lent"] = lent, True
        return lambda: attributes.update(forward=own) if own else attributes.pop("forward", None)
    # Dynamo in torch 2.11 cannot remove an attribute again, so a trace replaces the whole layer.
    siblings: dict[str, Any] = [("", model), *path_to(model, head)][-2][1]._modules
    places = {name: head for name, child in siblings.items() if child is head}
    siblings.update({name: _TracedHead(head, forward) for name in places})
    return lambda: siblings.update(places)
