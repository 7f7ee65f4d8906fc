"""What `declare` derives from a planner, and what it refuses."""

from typing import NamedTuple

import pytest
import torch
import triton.language as tl

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.declaration import Gradient, declare
from flag_gems.runtime.triton_adapter.groups import flattened, jit_with_groups


@pytest.mark.parametrize("keyword", ["runtime_scalars", "writes"])
def test_an_unknown_name_is_an_error(keyword):
    with pytest.raises(ValueError, match=f"{keyword} names 'factr'"):
        declare("scale", listed=False, **{keyword: ["factr"]})(lambda ctx, x, factor: x)


def test_a_name_is_declared_once():
    with pytest.raises(ValueError, match="already an op named mm"):
        declare("mm")(lambda ctx, x: x)


def test_every_declared_overload_is_atens():
    known = {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()}
    assert [x for op in OPS.values() for x in op.overloads if x not in known] == []


@pytest.mark.parametrize(
    ("op", "schema"),
    [
        ("accumulate_product", "(Tensor(a0!) total, Tensor a, Tensor b, bool first) -> ()"),
        ("topk_softmax", "(Tensor logits, int k, bool renormalize) -> (Tensor, Tensor, Tensor)"),
        (
            "programmable_attention",
            "int? right, SymInt offset, float? softcap, float scale, str? hooks, int[]? config",
        ),
    ],
)
def test_schemas_come_from_annotations(op, schema):
    assert schema in str(OPS[op].custom_op._schema)


def differentiated(name):
    gradient = Gradient(
        lambda call, y: {"y": y}, lambda saved, needs, grad: {name: grad * saved.factor * saved.y}
    )
    setup, gradients = gradient.rules(["factor", "x"])

    class Exponential(torch.autograd.Function):
        forward = staticmethod(lambda factor, x: (factor * x).exp())
        setup_context, backward = staticmethod(setup), staticmethod(gradients)

    x = torch.zeros((), requires_grad=True)
    return torch.autograd.grad(Exponential.apply(3.0, x), x)[0]


def test_gradients_go_by_name():
    assert differentiated("x") == 3
    with pytest.raises(TypeError, match=r"'z'.*no argument"):
        differentiated("z")


class Vector(NamedTuple):
    base: object
    step: int
    SIZE: tl.constexpr


@jit_with_groups(do_not_specialize=["x_step"])
def first(x: Vector, out):
    tl.store(out, tl.sum(tl.load(x.base + tl.arange(0, x.SIZE) * x.step)))


def test_a_group_reaches_the_compiler_flat():
    assert first.arg_names == list(flattened({"x": Vector(None, 1, 4), "out": None}))
    assert [x.name for x in first.params if x.is_constexpr] == ["x_SIZE"]
    assert [x.name for x in first.params if x.do_not_specialize] == ["x_step"]
    assert "tl.load(x + tl.arange(0, x_SIZE) * x_step)" in first.src


def misspelt(x: Vector):
    return x.stride


def test_a_field_that_a_group_lacks_is_an_error():
    with pytest.raises(TypeError, match="misspelt may only pass the group x"):
        jit_with_groups(misspelt)
