"""With the loss fused, `outputs.logits` is still what PyTorch would have given."""

import concurrent.futures
import copy
import gc
import io
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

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
    assert not output.logits.is_read and not widened.is_read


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
    assert (fused_steps(), flag_gems.stats()["cross_entropy"].triton) == (3, 5)
    assert type(output.logits) is torch.Tensor
    torch.testing.assert_close(output.loss, wanted)


def test_evaluation_gets_plain_logits_and_the_one_pass_loss(model):
    with torch.no_grad():
        wanted = model(tokens(), labels=tokens())
        with only_the_loss(fused_loss=True):
            got = model(tokens(), labels=tokens())
    assert (type(got.logits), flag_gems.stats()["cross_entropy"].triton) == (torch.Tensor, 1)
    torch.testing.assert_close((got.loss, got.logits), (wanted.loss, wanted.logits))


def test_fused_loss_false_leaves_the_loss_to_pytorch(model):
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


def parameter_gradients(model, loss, **options):
    model.zero_grad()
    loss.backward(**options)
    return [parameter.grad for parameter in model.parameters()]


def hooked(model, output):
    output.logits.register_hook(lambda gradient: gradient * (0.5 if type(gradient) is torch.Tensor else 9))
    return parameter_gradients(model, output.loss)


def hooked_in_place(model, output):
    output.logits.register_hook(lambda gradient: gradient.clamp_(-1e-3, 1e-3))
    return parameter_gradients(model, output.loss)


def retained(model, output):
    output.logits.retain_grad()
    return parameter_gradients(model, output.loss), output.logits.grad


def asked_for_then_updated(model, output):
    gradients = torch.autograd.grad(output.loss, [output.logits, model.lm_head.weight])
    with torch.no_grad():
        model.lm_head.weight.add_(gradients[1])
    return [gradient + 0 for gradient in gradients]


def copied_then_edited(model, output):
    kept = output.logits.detach().double()
    output.logits.detach()[..., 0] = -100
    return kept + 0, output.logits + 0, parameter_gradients(model, output.loss)


def given_other_data(model, output):
    alias = output.logits.detach()
    output.logits.data = torch.ones_like(alias)[0].T
    return alias + 0, output.logits + 0, output.logits.stride()


def differentiated_twice(model, output):
    (gradient,) = torch.autograd.grad(output.loss, model.lm_head.weight, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), [model.lm_head.weight, model.model.norm.weight])


def backward_twice(model, output):
    return [parameter_gradients(model, output.loss * n, retain_graph=True) for n in (1, 2)]


USES = (hooked, hooked_in_place, retained, asked_for_then_updated, copied_then_edited, given_other_data)


@pytest.mark.parametrize("use", [*USES, differentiated_twice, backward_twice])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_loss_passes_through_the_logits(family, use):
    def run():
        model = tiny(family, layers=1, tie_word_embeddings=False)
        return use(model, model(tokens(), labels=tokens()))

    wanted = run()
    with flag_gems.use_gems(include=["cross_entropy"]):
        got = run()
    assert fused_steps() == 1
    torch.testing.assert_close(got, wanted, **close)


def test_a_script_that_never_touches_the_logits_makes_nothing_of_their_size(model):
    with (
        only_the_loss(),
        mock.patch("flag_gems.fusion.transformers.lazy_logits.logits_of", side_effect=AssertionError),
    ):
        output = model(tokens(), labels=tokens())
        torch.autograd.grad(output.loss, list(model.parameters()), retain_graph=True)
        output.loss.backward()
    gc.disable()
    try:
        copies, loss = output.logits.source, output.loss
        del output
        assert isinstance(copies, weakref.ref) and copies() is None and loss.grad_fn
    finally:
        gc.enable()


@pytest.mark.parametrize("fused_loss", [None, True])
@pytest.mark.parametrize("count", [{}, {"num_items_in_batch": torch.tensor(0)}], ids=["mean", "trainer"])
def test_a_batch_with_no_label_has_no_gradient(model, fused_loss, count):
    with only_the_loss(fused_loss=fused_loss):
        loss = model(tokens(), labels=torch.full_like(tokens(), -100), **count).loss
        assert not any(gradient.any() for gradient in parameter_gradients(model, loss))
    assert fused_steps() == 1


def with_an_accuracy(rows, target):
    with torch.no_grad():
        rows.argmax(-1)
    return F.cross_entropy(rows, target)


@pytest.mark.parametrize(
    "loss",
    [
        with_an_accuracy,
        flag_gems.cross_entropy_loss,
        lambda rows, target: (
            checkpoint(F.cross_entropy, rows, target, use_reentrant=True) + rows.square().mean()
        ),
    ],
)
@pytest.mark.parametrize("place", ["loss_function", "helper", "functional"])
def test_a_loss_of_the_scripts_own_gets_an_ordinary_tensor(loss, place, monkeypatch):
    model, seen, stock = tiny(layers=1), [], F.cross_entropy

    def own(logits, labels, *args, **kwargs):
        seen.append(type(logits))
        with mock.patch.object(F, "cross_entropy", stock):
            return loss(logits.view(-1, 96), labels.flatten())

    if place == "loss_function":
        model.loss_function = own
    else:
        name = "transformers.loss.loss_utils.fixed" if place == "helper" else "torch.nn.functional."
        monkeypatch.setattr(f"{name}{'_' * (place == 'helper')}cross_entropy", own)
    wanted = parameter_gradients(model, model(tokens(), labels=tokens()).loss)
    with only_the_loss():
        got = parameter_gradients(model, model(tokens(), labels=tokens()).loss)
    assert seen == [torch.Tensor] * 2
    torch.testing.assert_close(got, wanted, **close)


def test_a_forward_that_hands_its_logits_to_unknown_code_is_left_alone():
    model, seen = tiny(layers=1), []

    class Own(type(model)):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids)[0])
            seen.append(type(logits))
            return self.loss_function(logits, labels, 96)

    model.__class__ = Own
    assert flag_gems.patch(model).left[""] == "its logits go to code that we do not know"
    model(tokens(), labels=tokens())
    assert seen == [torch.Tensor]


def test_a_loss_scale_reaches_the_rare_tokens_of_a_model_in_fp16():
    model, ids = tiny(layers=0, initializer_range=0.02), tokens() % 8
    with torch.no_grad():
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight[:, 0], model.lm_head.weight[8:, 0] = 1.0, -2.9

    def of_rare_tokens():
        with torch.autocast(ids.device.type, torch.float16):
            loss = model(ids, labels=ids).loss
        return torch.autograd.grad(loss * 2**14, model.lm_head.weight)[0][8:, 0]

    wanted = of_rare_tokens()
    with running_as(ops=["cross_entropy"]):
        torch.testing.assert_close(of_rare_tokens(), wanted, rtol=0.01, atol=0)
    assert wanted.all() and flag_gems.stats()["cross_entropy_in_place"].triton
