"""For ops that have no gradient."""

from typing import Any, NoReturn

from flag_gems.functional.library import Gradient


def refused_gradient(function: str, instead: str) -> Gradient:
    """Raises in the backward pass, so that inference on parameters needs no `torch.no_grad`."""

    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError(f"flag_gems.{function} has no gradient; {instead}")

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    return Gradient(save, backward)
