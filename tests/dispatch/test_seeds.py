"""Under the default policy a seed gives PyTorch's numbers."""

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from tests.harness import DEVICE

DRAWS = {
    "split": lambda x: torch.tensor(torch.utils.data.random_split(range(10), [7, 3])[1].indices),
    "sampler": lambda x: torch.tensor(list(torch.utils.data.WeightedRandomSampler([1, 2, 3], 20))),
    "randn": torch.randn_like,
    "init": lambda x: torch.nn.init.kaiming_uniform_(x.clone()),
    "dropout": F.dropout,
    "multinomial": lambda x: torch.multinomial(x[0, 0], 3),
    "gumbel": lambda x: F.gumbel_softmax(x).argmax(-1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_and_the_one_after_it_are_pytorchs(draw):
    def seeded():
        torch.manual_seed(0)
        return draw(torch.ones(1, 2, 8, 16, device=DEVICE)), torch.rand(3, device=DEVICE)

    wanted = seeded()
    with flag_gems.use_gems():
        torch.testing.assert_close(seeded(), wanted)


@pytest.mark.parametrize("options", [{"policy": "triton"}, {"include": ["uniform_"]}], ids=str)
def test_our_generators_run_when_they_are_asked_for(options):
    for asked in ({}, options, {}):
        with flag_gems.use_gems(**asked):
            torch.rand(4, device=DEVICE)
    assert flag_gems.stats()["uniform_"].triton == 1
