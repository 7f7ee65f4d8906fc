import functools

import torch

from tests.opinfo import Family


def _extra(dtype, device):
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return
    make = functools.partial(torch.testing.make_tensor, dtype=dtype, device=device)
    ends = torch.tensor([8, 8, 24], dtype=torch.int32, device=device)
    matrix, batch = make(24, 24), make(3, 24, 24)
    yield "groups of rows", lambda: torch._grouped_mm(matrix, batch.mT, ends)
    yield "groups of columns", lambda: torch._grouped_mm(batch, matrix.mT, ends)
    yield "groups of depth", lambda: torch._grouped_mm(matrix.mT, matrix, ends)
    yield "groups of one size", lambda: torch._grouped_mm(batch, batch.mT)
    if device != "cpu":  # PyTorch has no CPU kernel to compare with.
        yield "mm to fp32", lambda: torch.mm(matrix, matrix, torch.float32)
        yield "bmm to fp32", lambda: torch.bmm(batch, batch, torch.float32)
        yield "addmm to fp32", lambda: torch.addmm(matrix, matrix, matrix, torch.float32)


FAMILY = Family(folders=["gemm"], opinfos=["mm", "bmm", "addmm", "baddbmm"], extra=_extra)
