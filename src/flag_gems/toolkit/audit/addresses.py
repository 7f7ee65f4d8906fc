"""Finds gathers and scatters in Triton's IR: accesses whose neighbouring addresses each come from data."""

import re

_VALUE = re.compile(r"%[\w.$-]+")
_LAST_SIZE = re.compile(r"tensor<(?:\d+x)*(\d+)x")
_ACCESS = re.compile(r"tt\.(load|store) (%[\w.$-]+)")


def scattered_accesses(ir: str) -> set[str]:
    """Which of "load" and "store" has one. An index for each row is none: a row moves in one piece."""
    lines = [line.partition(" loc(")[0] if "= scf." not in line else line for line in ir.splitlines()]
    from_data: set[str] = set()
    for _ in range(2):  # A loop's second step sees what its first yields.
        _spread(lines, from_data)
    accesses = filter(None, map(_ACCESS.search, lines))
    return {access[1] for access in accesses if access[2] in from_data}


def _spread(lines: list[str], from_data: set[str]) -> None:
    carried: dict[int, list[str]] = {}
    """By depth: the results of the open loop or branch, and the values that it passes round."""
    for line in lines:
        depth, text = len(line) - len(line.lstrip()), line.strip()
        left, _, right = text.partition(" = ") if text.startswith("%") else ("", "", text)
        results, operands = _VALUE.findall(left), _VALUE.findall(right)
        depends = not from_data.isdisjoint(operands)
        if right.startswith(("scf.for", "scf.if", "scf.while")):
            carried[depth] = results = [*results, *re.findall(r"(%[\w.$-]+) = %", right.partition("(")[2])]
        elif right.startswith("scf.yield"):
            results = carried.get(depth - 2, [])
        elif not right.endswith("{") and _LAST_SIZE.findall(right)[-1:] in ([], ["1"]):
            continue
        if depends or right.startswith("tt.load"):
            from_data.update(results)
