"""An fp16 output layer in which most classes are less likely than the smallest fp16 number."""

import torch

from tests.harness import Tensors

COMMON = 8


def rare_classes(rows, classes, hidden, logit=-16.5, seed=0):
    r = Tensors(torch.float16, seed)
    x, weight = r(rows, hidden, scale=0.3), r(classes, hidden, scale=0.3)
    x[:, 0], weight[COMMON:, 0] = 1, logit
    return x.requires_grad_(), weight.requires_grad_()


def assert_keeps_rare_classes(grad, exact):
    """The first input is 1 in every row, so nothing cancels in its weights' gradients."""
    torch.testing.assert_close(grad[COMMON:, 0].cpu().double(), exact[COMMON:, 0], rtol=0.02, atol=0)
