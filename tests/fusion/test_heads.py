"""The loss is fused through an output layer's hooks and adapters, and the engines that wrap a model."""

import contextlib
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from accelerate.utils import convert_outputs_to_fp32
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import flag_gems
from flag_gems.fusion import account
from flag_gems.fusion.transformers import lazy_logits, lazy_tensor
from flag_gems.fusion.transformers.loss_fusion import DESCRIPTION
from tests.harness import DEVICE, interpreter_only
from tests.models import tiny, tokens

close = {"rtol": 1e-4, "atol": 1e-5}


def only_the_loss():
    return flag_gems.use_gems(include=["cross_entropy"])


def outcomes():
    return dict(account.summary().sites[DESCRIPTION])


def step(model, second_loss=False):
    torch.manual_seed(2)
    model.zero_grad()
    output = model(input_ids=tokens(), labels=tokens(), use_cache=False)
    (output.loss + (output.logits.square().mean() if second_loss else 0)).backward()
    grads = [x.grad for x in model.parameters() if x.grad is not None]
    return output.loss, [getattr(x, "full_tensor", x.clone)() for x in grads], output.logits


def assert_fused_and_stocks(model):
    wanted = step(model)
    with only_the_loss(), mock.patch.object(lazy_logits, "logits_of", side_effect=AssertionError):
        got = step(model)
    assert outcomes() == {None: 1} and not got[2].is_read
    torch.testing.assert_close((*got[:2], got[2].clone()), wanted, **close)
    assert outcomes() == {"the script reads `logits`, so they are computed too": 1}


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "init_lora_weights": False} | options)


HEADS = {
    "copy": lora(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "lora": lora(target_modules=["q_proj", "lm_head"], lora_dropout=0.25),
    "new tokens": lora(target_modules=["q_proj"], trainable_token_indices=[5, 17, 40]),
}


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(("head", "family"), [*((head, "llama") for head in HEADS), ("lora", "gemma2")])
def test_a_peft_head_is_fused(head, family):
    model = peft.get_peft_model(tiny(family, layers=1, tie_word_embeddings=head == "new tokens"), HEADS[head])
    assert_fused_and_stocks(model)


@pytest.mark.parametrize("trains_the_base", [False, True])
def test_two_adapters_on_the_head_and_a_second_loss(trains_the_base):
    model = peft.get_peft_model(tiny(layers=1), lora(target_modules=["lm_head"]))
    model.add_adapter("other", lora(target_modules=["lm_head"], r=3))
    model.base_model.set_adapter(["default", "other"])
    model.lm_head.base_layer.requires_grad_(trains_the_base)
    assert_fused_and_stocks(model)
    wanted = step(model, second_loss=True)[:2]
    with only_the_loss():
        torch.testing.assert_close(step(model, second_loss=True)[:2], wanted, **close)


def test_dora_on_the_head_runs_pefts_code():
    model = peft.get_peft_model(tiny(layers=1), lora(target_modules=["lm_head"], use_dora=True))
    wanted = step(model)
    with only_the_loss():
        torch.testing.assert_close(step(model), wanted, rtol=0, atol=0)
    assert None not in outcomes()


def test_accelerates_hooks_and_a_pre_hook_all_run():
    model = tiny(layers=1)
    for module in (model, model.lm_head):
        add_hook_to_module(module, AlignDevicesHook(DEVICE, io_same_device=True))
    model.lm_head.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    hook, forward = model.lm_head._hf_hook, model.lm_head.forward
    with mock.patch.object(hook, "post_forward", wraps=hook.post_forward) as heard:
        assert_fused_and_stocks(model)
    assert heard.call_count == 2 and model.lm_head.forward is forward


def test_an_offloaded_head_is_fused():
    assert_fused_and_stocks(cpu_offload(tiny(layers=1), torch.device(DEVICE)))


class Doubling(ModelHook):
    def post_forward(self, module, output):
        assert type(output) is torch.Tensor
        return output * 2


@pytest.mark.parametrize(
    ("watch", "reason"),
    [
        (lambda head: add_hook_to_module(head, Doubling()), "a forward of its own"),
        (lambda head: head.register_forward_hook(lambda *x: Doubling().post_forward(*x[::2])), "remove it"),
    ],
)
def test_a_hook_of_the_scripts_own_gets_the_logits(watch, reason):
    watch((model := tiny(layers=1)).lm_head)
    wanted = step(model)
    with only_the_loss():
        torch.testing.assert_close(step(model), wanted, rtol=0, atol=0)
    assert [reason in x for x in outcomes()] == [True]


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@interpreter_only
@pytest.mark.parametrize("widened", [False, True])
def test_ddp_looks_for_unused_parameters_without_the_logits(one_rank, widened):
    model = tiny(layers=1)
    model.unused = torch.nn.Parameter(torch.ones(3))
    with only_the_loss() if widened else contextlib.nullcontext():  # As accelerate does after `enable()`.
        if widened:
            model.forward = convert_outputs_to_fp32(model.bfloat16().forward)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if not widened:
        return assert_fused_and_stocks(wrapped)
    with only_the_loss():
        logits = step(wrapped)[2]
    assert (logits.dtype, logits.is_read, outcomes()) == (torch.float32, False, {None: 1})


@interpreter_only
@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_a_column_wise_head_is_fused(one_rank, library):
    model, mesh = tiny(layers=1), init_device_mesh("cpu", (1,))
    if library == "torch":
        parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    else:
        from transformers.distributed import tensor_parallel

        style = tensor_parallel.ColwiseParallel(output_layouts=Replicate())
        style.shard_param(model.lm_head, "weight", mesh)
        style.install_forward(model.lm_head, mesh)
    assert_fused_and_stocks(model)


def test_data_parallel_gathers_the_logits_only_when_they_are_read():
    model = tiny(layers=1)
    wanted = torch.cat([model(tokens(seed=seed)).logits for seed in (1, 2)]).cpu()
    with only_the_loss():
        parts = [model(tokens(seed=seed), labels=tokens()).logits for seed in (1, 2)]
        assert torch.nn.parallel.comm.gather.__wrapped__
    with torch.no_grad():
        joined = lazy_tensor.gather(lambda tensors, dim, _: torch.cat(tensors, dim).cpu(), parts, 0, -1)
    assert not any(x.is_read for x in (joined, *parts))
    torch.testing.assert_close(joined.clone(), wanted, **close)


def _train_column_wise(rank, folder):
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    model = tiny(layers=1)
    parallelize_module(
        model.lm_head, init_device_mesh("cpu", (2,)), ColwiseParallel(output_layouts=Replicate())
    )
    assert_fused_and_stocks(model)
    with only_the_loss():
        for _ in range(5):  # One rank's reading must not change its collectives.
            logits = step(model)[2]
            assert rank or logits.isfinite().all()
    dist.destroy_process_group()


@interpreter_only
@pytest.mark.slow
def test_two_ranks_share_the_tokens_of_a_column_wise_head(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_train_column_wise, (tmp_path,), nprocs=2)
