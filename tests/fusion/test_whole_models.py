"""With every op enabled, whole models match PyTorch and leave it almost nothing to compute."""

import collections
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flag_gems
from tests.harness import running_as
from tests.models import batch_for, tiny, tokens, train

slow = pytest.mark.slow
TEXT_MODELS = ["llama", *(pytest.param(name, marks=slow) for name in ("qwen3", "mixtral", "gpt2", "t5"))]
MODELS = [*TEXT_MODELS, "resnet", *(pytest.param(name, marks=slow) for name in ("bert", "vit"))]

_NOT_COMPUTE = {"_local_scalar_dense", "_unsafe_view", "promote_types", "resize_", "scalar_tensor", "set_"}
"""On the CPU `scalar_tensor` only wraps a number. On a device it calls our `fill_`."""


class Census(TorchDispatchMode):
    """Sorts every call by who computed it, those of ops that we do not patch included."""

    def __init__(self):
        super().__init__()
        self.ours, self.pytorchs = 0, collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        flag_gems.reset_stats()
        result = function(*args, **(kwargs or {}))
        counts, name = flag_gems.stats().values(), function.overloadpacket.__name__
        allocates = "empty" in name or function.namespace == "profiler"
        if counts and not any(count.native for count in counts):
            self.ours += 1
        elif not (
            function.is_view or torch.Tag.inplace_view in function.tags or allocates or name in _NOT_COMPUTE
        ):
            self.pytorchs[name] += 1
        return result

    def assert_nearly_all_ours(self):
        assert self.ours >= 0.99 * (self.ours + self.pytorchs.total()) > 0, (self.ours, self.pytorchs)


@pytest.mark.parametrize("family", MODELS)
def test_a_training_step(family):
    model = tiny(family, layers=1)
    stock, batch = copy.deepcopy(model), batch_for(model)
    wanted = train(stock, [batch])
    with running_as(ops=None, strict=False), Census() as census:
        got = train(model, [batch])
    census.assert_nearly_all_ours()
    assert got == pytest.approx(wanted, rel=1e-5)
    largest = max(float(x.grad.abs().max()) for x in stock.parameters())
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=2e-5 * largest)
        # Adam's first step is the gradient's sign, which is noise where the gradient is.
        clear = theirs.grad.abs() > 1e-3 * largest
        torch.testing.assert_close(ours[clear], theirs[clear], rtol=0, atol=1e-5)
    torch.testing.assert_close(list(model.buffers()), list(stock.buffers()))


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_generation(family):
    model, prompt = tiny(family, layers=1).eval(), tokens(2, 5)
    settings = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    wanted = model.generate(prompt, do_sample=False, **settings)
    with running_as(ops=None, strict=False), Census() as census:
        got = model.generate(prompt, do_sample=False, **settings)
        # With one candidate left, sampling runs its sort, scan and draw, and must still pick the same.
        sampled = model.generate(prompt, do_sample=True, top_k=5, top_p=1e-6, **settings)
    census.assert_nearly_all_ours()
    assert got.sequences.tolist() == sampled.sequences.tolist() == wanted.sequences.tolist()
    torch.testing.assert_close(got.scores, wanted.scores, rtol=1e-4, atol=1e-4)
