"""Models that are not causal language models: one that sees images, and diffusers' two transformers."""

import pytest
import torch
import transformers

from tests.families.sweep import fusing
from tests.fusion.test_capture import GATE, NORM, ROPE, assert_same, fused_sites
from tests.harness import DEVICE

pytestmark = pytest.mark.slow


def assert_fused_like_stock(model, loss, fusions):
    def step():
        value = loss()
        return [value, *torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)]

    wanted = step()
    with fusing():
        assert_same(step(), wanted)
        assert all(fused_sites().get(name) for name in fusions), fused_sites()


def test_qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=60)
    with torch.device(DEVICE):
        model = transformers.Qwen3VLForConditionalGeneration(config)
        ids = torch.tensor([[1, 2, 60, 60, 60, 60, 3, 4]])
        image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    inputs = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 60).int(), **image}
    assert_fused_like_stock(model, lambda: model(**inputs).loss, [NORM, ROPE, GATE])


def test_flux():
    from diffusers import FluxTransformer2DModel

    with torch.device(DEVICE):
        model = FluxTransformer2DModel(
            in_channels=4,
            num_layers=2,
            num_single_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 6, 6),
        )
        states = torch.randn(1, 12, 4), torch.randn(1, 5, 32), torch.randn(1, 32)
        places = torch.ones(1), torch.randn(12, 3), torch.randn(5, 3)
    assert_fused_like_stock(model, lambda: model(*states, *places).sample.square().mean(), [ROPE])


def test_wan():
    from diffusers import WanTransformer3DModel

    with torch.device(DEVICE):
        model = WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            in_channels=4,
            out_channels=4,
            text_dim=16,
            freq_dim=16,
            ffn_dim=32,
            num_layers=2,
            rope_max_seq_len=32,
        )
        inputs = torch.randn(1, 4, 2, 4, 4), torch.ones(1), torch.randn(1, 5, 16)
    assert_fused_like_stock(model, lambda: model(*inputs).sample.square().mean(), [ROPE])
