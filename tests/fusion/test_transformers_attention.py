"""Windowed and capped models give what they give without us, and their windows reach the kernel."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flag_gems
from tests.harness import DEVICE, running_as

transformers = pytest.importorskip("transformers")

WINDOW, CAP = 5, 0.7
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "mistral": ("MistralConfig", {}),
    "qwen2": ("Qwen2Config", {"use_sliding_window": True, **MIXED}),
    "gemma2": ("Gemma2Config", {"attn_logit_softcapping": CAP, "query_pre_attn_scalar": 9, **MIXED}),
    "gemma3": ("Gemma3TextConfig", MIXED),
}
IDS = torch.randint(3, 50, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [3]])).long().to(DEVICE)
INPUTS = {
    "plain": {},
    "padded": {"attention_mask": LEFT_PADDED},
    "packed": {"position_ids": torch.tensor([[*range(8), *range(4)]], device=DEVICE)},
}


def build(family, implementation, **changes):
    name, extras = FAMILIES[family]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"vocab_size": 50, "num_hidden_layers": 2, "head_dim": 16, "initializer_range": 0.3}
    config = getattr(transformers, name)(sliding_window=WINDOW, **sizes, **extras, **changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.config._attn_implementation = implementation
    return model.to(DEVICE).eval()


@contextlib.contextmanager
def installed():
    """Yields the window, the cap and whether there is a mask, of each forward launch."""
    launched = []
    with running_as(ops=["attention"], strict=False) as ran:
        yield launched
    # Plain SDPA's launches have the same name, and no log-sum-exp.
    forward = (x.arguments for x, name in zip(ran.launches, ran.kernels, strict=True) if name == "attention")
    launched += [
        (x["window_left"], x["scoring_softcap"], x["mask"] is not None)
        for x in forward
        if x["lse"] is not None
    ]


def compare(run):
    wanted = run()
    with installed() as launched:
        got = run()
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    return launched


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize(
    ("family", "implementation"),
    [("mistral", "sdpa"), ("mistral", "eager"), ("qwen2", "sdpa"), ("gemma2", "eager"), ("gemma3", "sdpa")],
)
def test_logits_match_at_every_position_and_the_window_is_used(family, implementation, inputs):
    model = build(family, implementation)
    with torch.inference_mode():
        launched = compare(lambda: model(IDS, use_cache=False, **INPUTS[inputs]).logits)
    masked, cap = inputs != "plain", CAP if family == "gemma2" else None
    second = [(WINDOW - 1 if family == "mistral" else None, cap, masked)]
    if family != "mistral" and implementation == "sdpa" and not masked:
        second = []  # Plain causal attention needs no mask.
    assert launched == [(WINDOW - 1, cap, masked), *second]


def test_sdpa_treats_a_cap_as_this_release_does():
    model = build("gemma2", "sdpa")
    try:
        model(IDS)
    except ValueError:
        with installed(), pytest.raises(ValueError, match="softcap"):
            model(IDS)
    else:
        assert compare(lambda: model(IDS).logits) == [(WINDOW - 1, None, False)]


@pytest.mark.parametrize("inputs", ["plain", "padded"])
@pytest.mark.parametrize(("family", "implementation"), [("qwen2", "sdpa"), ("gemma2", "eager")])
def test_gradients_match_under_checkpointing(family, implementation, inputs):
    model = build(family, implementation).train()
    model.gradient_checkpointing_enable()

    def gradients():
        loss = model(IDS, labels=IDS, use_cache=False, **INPUTS[inputs]).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    assert len(compare(gradients)) == (2 if (family, inputs) == ("qwen2", "plain") else 4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "implementation"), [("mistral", "sdpa"), ("gemma2", "eager")])
def test_generation_matches(family, implementation, cache):
    model = build(family, implementation)
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    launched = compare(lambda: model.generate(IDS, attention_mask=LEFT_PADDED, **options).logits)
    assert cache == "static" or launched[0][0] == WINDOW - 1


def test_a_second_chunk_is_placed_after_the_cache():
    model = build("mistral", "sdpa")

    def second_chunk():
        cache = transformers.DynamicCache(config=model.config)
        model(IDS[:, :7], None, None, cache)
        return model(IDS[:, 7:], None, None, cache).logits

    with torch.no_grad():
        assert compare(second_chunk) == [(WINDOW - 1, None, False)] * 4


def test_calls_that_want_weights_are_left_alone_and_a_scripts_mask_has_no_window():
    model = build("gemma2", "eager")
    own_mask = torch.zeros(2, 1, 12, 12, device=DEVICE)
    assert compare(lambda: model(IDS, attention_mask=own_mask).logits) == [(None, CAP, True)] * 2
    assert compare(lambda: model(IDS, output_attentions=True).attentions) == []
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(lambda module, args, out: (out[0] * out[1].amax(), out[1]))
    assert compare(lambda: model(IDS).logits) == []


def test_a_mask_that_is_edited_loses_its_window():
    model = build("mistral", "sdpa")

    def show_first_key(module, args, kwargs):
        kwargs["attention_mask"][0, ..., 0] = True

    model.model.layers[1].self_attn.register_forward_pre_hook(show_first_key, with_kwargs=True)
    with torch.inference_mode():
        assert len(compare(lambda: model(IDS[:1]).logits)) == 1


def test_no_wait_for_the_device_is_added():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
            return func(*args, **(kwargs or {}))

    def reads():
        with torch.no_grad(), Reads() as mode:
            model(IDS, attention_mask=LEFT_PADDED)
        return mode.count

    model = build("gemma2", "eager")
    assert len(compare(reads)) == 2


def test_installing_twice_and_uninstalling_leaves_transformers_as_it_was():
    def patched():
        masks = transformers.AttentionMaskInterface._global_mapping
        return transformers.AttentionInterface.get_interface, masks["sdpa"], masks["eager"]

    before = patched()
    for _ in range(2):
        flag_gems.enable()
        torch.nn.Linear(1, 1)(torch.ones(1))
    assert not set(patched()) & set(before)
    for _ in range(2):
        flag_gems.disable()
    assert patched() == before
