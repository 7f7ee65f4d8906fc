"""Makes the functions on a call's hot path from source text, where a loop would cost more than its body."""

import functools
from collections.abc import Callable
from typing import Any


class Source:
    """Values stay out of the text, so that calls of one form share its compilation."""

    def __init__(self) -> None:
        self._values: list[Any] = []

    def named(self, value: Any) -> str:
        self._values.append(value)
        return f"value{len(self._values) - 1}"

    def function(self, parameters: str, *lines: str) -> Callable[..., Any]:
        return _maker(len(self._values), parameters, lines)(*self._values)


@functools.lru_cache(maxsize=2048)
def _maker(count: int, parameters: str, lines: tuple[str, ...]) -> Callable[..., Callable[..., Any]]:
    values = ", ".join(f"value{number}" for number in range(count))
    body = "".join(f"\n  {line}" for line in lines)
    found: dict[str, Any] = {"__name__": __name__}
    exec(f"def make({values}):\n def unrolled({parameters}):{body}\n return unrolled", found)
    return found["make"]
