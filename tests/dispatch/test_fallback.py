"""Input that no planner takes gives PyTorch's own result, or its own error."""

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from tests.harness import Tensors, running_as

sdpa = F.scaled_dot_product_attention


def complex_matrix(r):
    return torch.view_as_complex(r(3, 3, 2))


def nested(r):
    return torch.nested.nested_tensor([r(3, 2, 8), r(5, 2, 8)], layout=torch.jagged)


RESULTS = {
    "sparse": lambda r: torch.mm(r(3, 3).to_sparse(), r(3, 3)),
    "complex": lambda r: torch.mm(complex_matrix(r).conj(), complex_matrix(r)),
    "alpha zero": lambda r: torch.addmm(r(3), r(3, 3), r(3, 3), alpha=0),
    "out of another shape": lambda r: torch.mm(r(3, 3), r(3, 3), out=r(2, 2)),
    "negated view": lambda r: F.rms_norm(complex_matrix(r).conj().imag, (3,)),
    "complex norm": lambda r: F.rms_norm(complex_matrix(r), (3,)),
    "nested norm": lambda r: F.rms_norm(nested(r), (8,)).values(),
    "meta": lambda r: torch.tensor(sdpa(*[r(1, 2, 3, 8).to("meta")] * 3).shape),
    "large head": lambda r: sdpa(r(1, 1, 3, 264), r(1, 1, 3, 264), r(1, 1, 3, 264)),
    "one query head on many": lambda r: sdpa(r(1, 1, 3, 8), r(1, 2, 3, 8), r(1, 2, 3, 8)),
    "k and v grouped differently": lambda r: sdpa(
        r(1, 4, 3, 8), r(1, 2, 3, 8), r(1, 1, 3, 8), enable_gqa=True
    ),
}
ERRORS = {
    "inner sizes": lambda r: torch.mm(r(3, 5), r(4, 2)),
    "mixed dtypes": lambda r: torch.mm(r(3, 3), r(3, 3).half()),
    "a vector": lambda r: torch.mm(r(3), r(3, 3)),
    "batches": lambda r: torch.bmm(r(2, 3, 3), r(3, 3, 3)),
    "bias shape": lambda r: torch.addmm(r(4), r(3, 3), r(3, 3)),
    "out dtype": lambda r: torch.mm(r(3, 3), r(3, 3), out=r(3, 3).half()),
    "complex alpha": lambda r: torch.addmm(r(3), r(3, 3), r(3, 3), alpha=1j),
    "short weight": lambda r: F.rms_norm(r(2, 8), (8,), r(4)),
    "normalized shape": lambda r: F.rms_norm(r(2, 8), (4,)),
    "no normalized shape": lambda r: F.rms_norm(r(2, 8), ()),
    "integer norm": lambda r: F.rms_norm(r(2, 8).long(), (8,)),
    "sparse norm": lambda r: F.rms_norm(r(2, 8).to_sparse(), (8,)),
    "head sizes": lambda r: sdpa(r(1, 1, 3, 8), r(1, 1, 3, 16), r(1, 1, 3, 8)),
    "groups without enable_gqa": lambda r: sdpa(r(1, 4, 3, 8), r(1, 2, 3, 8), r(1, 2, 3, 8)),
    "uneven groups": lambda r: sdpa(r(1, 3, 3, 8), r(1, 2, 3, 8), r(1, 2, 3, 8), enable_gqa=True),
    "mask shape": lambda r: sdpa(*[r(1, 1, 3, 8)] * 3, r(3, 4)),
    "mask dtype": lambda r: sdpa(*[r(1, 1, 3, 8)] * 3, r(3, 3).long()),
    "attention dtypes": lambda r: sdpa(r(1, 1, 3, 8), r(1, 1, 3, 8).half(), r(1, 1, 3, 8)),
    "dropout above one": lambda r: sdpa(*[r(1, 1, 3, 8)] * 3, dropout_p=1.5),
    "sparse attention": lambda r: sdpa(*[r(1, 1, 3, 8).to_sparse()] * 3),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", RESULTS)
def test_unsupported_input_gives_pytorchs_result(case):
    wanted = RESULTS[case](Tensors())
    with running_as(strict=False):
        torch.testing.assert_close(RESULTS[case](Tensors()), wanted)


@pytest.mark.parametrize("case", ERRORS)
def test_invalid_input_gives_pytorchs_error(case):
    with pytest.raises((RuntimeError, IndexError)) as wanted:
        ERRORS[case](Tensors())
    with running_as(strict=False), pytest.raises(wanted.type) as got:
        ERRORS[case](Tensors())
    assert str(got.value).splitlines()[0] == str(wanted.value).splitlines()[0]
    assert any(record.native for record in flag_gems.stats().values())
