"""For functions that PyTorch lacks: what their kernels cannot take is an error that says why."""

from collections.abc import Sequence
from typing import Any

from flag_gems.functional.library import LibraryOp, needs_grad
from flag_gems.functional.tracing import is_traced, obstacle
from flag_gems.runtime import calls
from flag_gems.runtime.engine import Refusal, current_engine
from flag_gems.runtime.program import Action, KernelFailure
from flag_gems.runtime.registry import Op


def prepare_or_raise(op: Op, args: Sequence[Any]) -> tuple[Action, list[Any]]:
    """As `calls.insist`, with the compiler's own words where it was the one to refuse."""
    try:
        return calls.insist(op, args)
    except RuntimeError as refusal:
        engine, device = current_engine(), args[0].device
        if isinstance(plan := engine.plan(op, args, {}, device, routed=False), Refusal):
            raise
        try:
            engine.executor.program(plan, device)
        except KernelFailure as failure:
            raise RuntimeError(f"{refusal}. {_first_cause(failure)}") from failure
        raise


def _first_cause(error: BaseException) -> BaseException:
    """Triton wraps an error once for each function that it was inlining."""
    return error if error.__cause__ is None else _first_cause(error.__cause__)


class StrictOp(LibraryOp):
    """The reference serves only tracing, `torch.func` and derivatives that have no kernel."""

    def __call__(self, *args: Any) -> Any:
        differentiated = needs_grad(args)
        if obstacle(args) or is_traced(args[0]) or (differentiated and self._apply is None):
            return super().__call__(*args)
        program, slots = prepared = prepare_or_raise(self.op, args)
        if differentiated and self._apply is not None:
            return self._apply(*args, prepared)
        return program(slots)
