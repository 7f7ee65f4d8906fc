import torch

from tests.opinfo import Family


def _extra(dtype, device):
    x = (torch.arange(12, device=device) % 5).view(3, 4).to(dtype)
    if dtype != torch.bool:
        yield "isin of a number", lambda: torch.isin(2, x)
        yield "isin a number", lambda: torch.isin(x, 2, invert=True)


FAMILY = Family(
    folders=["reduce", "sorting"],
    opinfos=[
        *("sum", "mean", "prod", "var", "linalg.vector_norm", "count_nonzero", "all", "any"),
        *("amax", "amin", "aminmax", "max", "min", "argmax", "argmin"),
        *("cumsum", "nonzero", "sort", "topk", "histc", "isin"),
    ],
    extra=_extra,
)
