import torch

from tests.opinfo import Family

_PLAIN = """
arange bfloat16 bool byte cat clone constant_pad_nd contiguous double fill flip float full half int long
narrow nn.functional.pad ones_like select slice stack to tril triu zero_ zeros
"""


def _extra(dtype, device):
    x = torch.testing.make_tensor(4, 5, dtype=dtype, device=device)
    yield "fill with a tensor", lambda: x.clone().fill_(x[1, 2])


FAMILY = Family(folders=["layout"], opinfos=_PLAIN.split(), extra=_extra)
