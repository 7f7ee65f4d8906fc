"""Where the addresses in Triton's IR come from: which argument, and whether from data."""

import re

_VALUE = re.compile(r"%[\w.$-]+")
_LAST_SIZE = re.compile(r"tensor<(?:\d+x)*(\d+)x")
_POINTER = re.compile(r"(%[\w.$-]+): !tt\.ptr")
_ACCESS = re.compile(r"tt\.(load|store) (%[\w.$-]+)")


def may_load(ir: str) -> list[bool]:
    """For each pointer that the kernel takes. One that enters a loop, a branch or a call counts."""
    signature, *body = ir[ir.index("tt.func public") :].splitlines()
    return [_reaches_a_load({pointer}, body) for pointer in _POINTER.findall(signature)]


def _reaches_a_load(pointers: set[str], body: list[str]) -> bool:
    for line in body:
        if not pointers.isdisjoint(values := _VALUE.findall(line)):
            if re.search(r"tt\.(load|call|ptr_to_int|make_tensor)|scf\.", line):
                return True
            if line.lstrip().startswith("%"):
                pointers.add(values[0])
    return False


def scattered_accesses(ir: str) -> set[str]:
    """Which of "load" and "store" has a gather or a scatter. An index for each row is none."""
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
