import torch

from tests.opinfo import Family


def _extra(dtype, device):
    if dtype.is_floating_point:  # OpInfo's own bags all want a gradient.
        table, bags = torch.randn(9, 4).to(device, dtype), torch.tensor([[1, 8, 1], [0, 3, 2]], device=device)
        yield "bags with no gradient", lambda: torch.nn.functional.embedding_bag(bags, table)
    x = (torch.arange(12, device=device).view(3, 4) % 3).to(dtype)
    index = torch.tensor([[2, 0, 2, 1], [2, 1, 0, 1]], device=device)
    for reduce in ("add", "multiply"):
        yield f"scatter, {reduce} a number", lambda reduce=reduce: x.scatter(0, index, 2, reduce=reduce)
        yield f"scatter, {reduce} a tensor", lambda reduce=reduce: x.scatter(0, index, x, reduce=reduce)


FAMILY = Family(
    folders=["indexing"],
    opinfos=[
        *("gather", "take_along_dim", "index_select", "__getitem__"),
        *("index_put", "index_add", "index_copy", "masked_scatter"),
        *("scatter", "scatter_add", "scatter_reduce"),
        *("nn.functional.embedding", "nn.functional.embedding_bag"),
    ],
    extra=_extra,
)
