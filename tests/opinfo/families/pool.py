import torch
import torch.nn.functional as F

from tests.opinfo import Family

_POOLS = """
avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d max_pool2d
max_pool3d unfold
"""


def _extra(dtype, device):
    columns = torch.testing.make_tensor(2, 12, 12, dtype=dtype, device=device)
    if dtype.is_floating_point or dtype == torch.bool:
        yield "fold", lambda: F.fold(columns, (4, 5), 2)


FAMILY = Family(
    folders=["image.pool_ops"],
    opinfos=["max_pool2d_with_indices_backward", *(f"nn.functional.{name}" for name in _POOLS.split())],
    extra=_extra,
)
