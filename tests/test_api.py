"""docs/api.md is the list of promises. The code must offer exactly what it says."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import flag_gems
import flag_gems.fused

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()
NAMES = dict(re.findall(r"^(flag_gems\.[\w.]+)(\(.*\))?$", PAGE, re.MULTILINE))
SCHEMAS = re.findall(r"^flag_gems::.*$", PAGE, re.MULTILINE)


@pytest.mark.parametrize("name", NAMES)
def test_each_documented_name_has_its_documented_signature(name):
    found = pkgutil.resolve_name(name)
    if NAMES[name]:
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(found).parameters.values()]
        assert str(inspect.Signature(parameters)) == NAMES[name]


def test_nothing_is_exported_that_the_page_does_not_list():
    assert set(flag_gems.__all__) == {name.split(".")[1] for name in NAMES} | {"ops", "fused"}
    for module in (flag_gems.authoring, flag_gems.modules, flag_gems.testing):
        assert all(f"{module.__name__}.{name}" in NAMES for name in module.__all__)


def test_the_functions_are_also_where_flaggems_scripts_look():
    functions = {x for x in flag_gems.__all__ if ".ops." in getattr(getattr(flag_gems, x), "__module__", "")}
    # In `ops`, these three are families.
    assert (
        set(flag_gems.ops.__all__)
        == functions - {"attention", "gemm", "pointwise"}
        <= set(flag_gems.fused.__all__)
    )
    for module in (flag_gems.ops, flag_gems.fused):
        assert all(getattr(module, name) is getattr(flag_gems, name) for name in module.__all__)


def test_the_dispatcher_ops_have_their_documented_schemas():
    assert len(SCHEMAS) == 3
    for schema in SCHEMAS:
        parsed = torch._C.parse_schema(schema)
        assert getattr(torch.ops.flag_gems, parsed.name.partition("::")[2]).default._schema == parsed
