import torch

from tests.opinfo import Family

_ENTRIES = """
bernoulli exponential multinomial native_dropout_backward nn.functional.dropout normal rand_like
randn randn_like uniform
"""


def _extra(dtype, device):
    x = torch.testing.make_tensor(4, 5, dtype=dtype, device=device)
    p = torch.linspace(0, 1, 5, device=device)
    yield "bernoulli_ with a tensor", lambda: x.clone().bernoulli_(p)
    yield "bernoulli_ with a number", lambda: x.t().clone().bernoulli_(0.3)
    yield "randperm", lambda: torch.randperm(37, dtype=dtype, device=device)
    yield "normal with a number for mean", lambda: torch.normal(1.0, x.abs())
    yield "normal with a number for std", lambda: torch.normal(x.t(), 2.0)
    for p_drop, train in ((0.3, True), (0.0, None), (1.0, True), (0.3, False), (1.5, True)):
        for view in (x, x.t(), x[:, ::2], x[:0]):
            yield f"dropout {p_drop} {train}", lambda args=(view, p_drop, train): torch.native_dropout(*args)


FAMILY = Family(folders=["random"], opinfos=_ENTRIES.split(), extra=_extra)
