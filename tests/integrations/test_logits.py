"""With the loss fused, `outputs.logits` is still what PyTorch would have given."""

import concurrent.futures
import copy
import io

import numpy as np
import pytest
import torch

import flag_gems
from tests.harness import running_as
from tests.models import tiny, tokens

close = {"rtol": 1e-4, "atol": 1e-5}


def fused_steps():
    return flag_gems.stats()["cross_entropy_in_place"].triton


def only_the_loss(**options):
    return flag_gems.use_gems(include=["cross_entropy"], strict=True, **options)


@pytest.fixture(params=["llama", "gemma2"])
def model(request):
    return tiny(request.param, layers=1, tie_word_embeddings=True)


def test_logits_that_nobody_reads_are_never_computed(model):
    with only_the_loss():
        output = model(tokens(), labels=tokens())
        widened = output.logits.detach().double()
        output.loss.backward()
    assert (fused_steps(), output.logits.shape, output.logits.requires_grad) == (1, (2, 12, 96), True)
    assert output.logits._made is None and widened._made is None


def test_logits_read_after_the_update_are_those_of_the_forward_pass(model):
    wanted = model(tokens()).logits.detach()
    with only_the_loss():
        output = model(tokens(), labels=tokens())
        output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert fused_steps() == 1
    torch.testing.assert_close(output.logits.clone(), wanted, **close)


def test_a_second_loss_on_the_logits_has_its_gradient(model):
    def gradients():
        output = model(tokens(), labels=tokens())
        return torch.autograd.grad(output.loss + output.logits.square().mean(), list(model.parameters()))

    wanted = gradients()
    with only_the_loss():
        torch.testing.assert_close(gradients(), wanted, **close)
    assert fused_steps() == 1


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


READINGS = {
    "tolist": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "asarray": lambda x: torch.from_numpy(np.asarray(x.detach().cpu())),
    "saved": saved_and_loaded,
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "slice": lambda x: x[:, :-1].contiguous(),
    "in place": lambda x: x.clone().mul_(2) + x.detach().mul_(3) + x,
    "reshaped in place": lambda x: x.detach().transpose_(0, 1) + 0,
    "inference": lambda x: torch.inference_mode()(torch.argmax)(x, -1),
    "text": lambda x: torch.tensor(repr(x).count("[")),
}


@pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)
def test_every_way_of_reading_them_works(read):
    model = tiny(layers=1)
    wanted = read(model(tokens(), labels=tokens()).logits)
    with only_the_loss():
        got = read(model(tokens(), labels=tokens(), return_dict=False)[1])
    assert fused_steps() == 1
    torch.testing.assert_close(got, wanted, **close)


def test_a_script_that_always_reads_them_stops_paying_for_them_twice(model):
    wanted = model(tokens(), labels=tokens()).loss
    with only_the_loss():
        for _ in range(5):
            output = model(tokens(), labels=tokens())
            output.logits.argmax()
    assert (fused_steps(), flag_gems.stats()["cross_entropy"].triton) == (3, 2)
    assert type(output.logits) is torch.Tensor
    torch.testing.assert_close(output.loss, wanted)


def test_evaluation_gets_plain_logits_and_the_one_pass_loss(model):
    with torch.no_grad():
        wanted = model(tokens(), labels=tokens())
        with only_the_loss(fused_loss=True):
            got = model(tokens(), labels=tokens())
    assert (type(got.logits), flag_gems.stats()["cross_entropy"].triton) == (torch.Tensor, 1)
    torch.testing.assert_close((got.loss, got.logits), (wanted.loss, wanted.logits))


def test_fused_loss_false_keeps_the_logits_on_the_path_of_the_loss(model):
    with only_the_loss(), pytest.raises(RuntimeError, match="fused_loss=False"):
        model(tokens(), labels=tokens()).logits.retain_grad()
    flag_gems.reset_stats()
    with only_the_loss(fused_loss=False):
        output = model(tokens(), labels=tokens())
    assert torch.autograd.grad(output.loss, output.logits)[0].any()
    assert not flag_gems.stats()


@pytest.mark.parametrize("compiled", [False, True])
def test_fused_loss_true_gives_no_logits_even_under_the_compiler(model, compiled):
    def gradients(run):
        output = run(tokens(), labels=tokens(), use_cache=False)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    _, wanted = gradients(model)
    flag_gems.patch(model, fused_loss=True)
    with running_as(ops=["bmm"]):
        logits, got = gradients(
            torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        )
    assert (logits, fused_steps()) == (None, 1)
    assert type(model.lm_head) is torch.nn.Linear and "forward" not in vars(model.lm_head)
    torch.testing.assert_close(got, wanted, **close)


def test_another_thread_that_runs_the_model_meanwhile_gets_plain_logits():
    model, seen = tiny(layers=1), []

    def run_in_another_thread(*_):
        handle.remove()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(model, tokens()).result().logits)

    handle = model.model.register_forward_hook(run_in_another_thread)
    with only_the_loss():
        model(tokens(), labels=tokens())
    assert (type(seen[0]), fused_steps()) == (torch.Tensor, 1)
