"""Models whose linear layers are quantised get the fusions of dense ones."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.fusion import account
from flag_gems.modules import GemsFP8Linear, GemsInt8Linear
from tests.harness import DEVICE, running_as
from tests.models import step, tiny, tokens
from tests.ops.test_quantized import needs_fp8

OPS = ("gemm", "gated", "rms_norm", "rope")
AROUND = {"RoPE": 2, "gated activation": 2, "residual add with its norm": 2, "RMSNorm": 5}
SHARED = {"projections of one input": 4}
BF16 = functools.partial(torch.autocast, DEVICE, torch.bfloat16)


def converted(model, convert):
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, convert(child))
    return model


def fused():
    return {name: counts[None] for name, counts in account.summary().sites.items()}


def seeded_step(model, context=contextlib.nullcontext):
    torch.manual_seed(1)
    with context():
        return [x.detach().float() for x in (*step(model, tokens()), torch.rand(3, device=DEVICE))]


def fused_step(model, context=contextlib.nullcontext, steps=1):
    """The last one."""
    with running_as(ops=OPS):
        for _ in range(steps):
            flag_gems.reset_stats()
            found = seeded_step(model, context)
    return found


def errors(got, wanted):
    return torch.stack([(x - y).norm() / y.norm() for x, y in zip(got, wanted, strict=True)])


def qlora(bits, dtype, tmp_path, **options):
    pytest.importorskip("bitsandbytes")
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    tiny(dtype=torch.bfloat16, hidden_size=64, intermediate_size=128, head_dim=32).save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=quantization, device_map={"": DEVICE}, dtype=dtype
    )
    model.enable_input_require_grads()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **{"r": 4} | options)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_gets_every_fusion_that_lora_gets(bits, tmp_path):
    model = qlora(bits, torch.float32, tmp_path)
    # On a device, INT8 quantises the activations too, and one that rounds the other way shows.
    most = 0.1 if bits == 8 and DEVICE != "cpu" else 1e-4
    assert errors(seeded_step(model), fused_step(model, steps=2)).max() < most
    assert fused() == AROUND | SHARED | {"LoRA adapter": 14}


def test_qlora_in_bf16_with_dropout_is_as_accurate_as_stock(tmp_path):
    model, wide = (qlora(4, x, tmp_path, lora_dropout=0.3) for x in (torch.bfloat16, torch.float32))
    wide.load_state_dict({name: x for name, x in model.state_dict().items() if "lora" in name}, strict=False)
    truth = seeded_step(wide)
    stock, ours = errors(seeded_step(model, BF16), truth), errors(fused_step(model, BF16, steps=2), truth)
    assert stock.max() < 0.3 and (ours <= 3 * stock + torch.finfo(torch.bfloat16).eps).all(), ours / stock
    assert fused() == AROUND | SHARED | {"LoRA adapter": 14}


def test_int8_layers():
    model = converted(tiny(attention_bias=True), GemsInt8Linear)
    assert errors(seeded_step(model), fused_step(model)).max() < 1e-3
    assert fused() == AROUND | SHARED


@needs_fp8
def test_fp8_layers_quantise_a_shared_input_once():
    model = converted(tiny(layers=1), GemsFP8Linear.from_linear)
    # A value that rounds the other way is off by an eighth.
    assert errors(seeded_step(model), fused_step(model)).max() < 0.05
    assert fused() == {name: count // 2 for name, count in (AROUND | SHARED).items()} | {"RMSNorm": 3}
    # Each of seven layers has three matmuls of two operands. x and its transpose serve q, k, v and gate, up.
    assert flag_gems.stats()["quantize"].triton == 7 * 6 - 2 * 3


@pytest.mark.slow
def test_torchaos_layers():
    quantization = pytest.importorskip("torchao.quantization")
    model = tiny().eval()
    quantization.quantize_(model.model, quantization.Int8WeightOnlyConfig())
    with torch.no_grad():
        wanted = model(tokens()).logits
        with running_as(ops=OPS):
            for _ in range(2):
                torch.testing.assert_close(model(tokens()).logits, wanted, rtol=1e-3, atol=1e-4)
    assert fused() == AROUND
