"""DPO and GRPO on the per-token loss, so that neither the policy's nor the reference's logits are held."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import flag_gems

LogProbs = Callable[[Any, Tensor, Tensor], Tensor]


def fused_log_probs(model: Any, ids: Tensor, in_answer: Tensor) -> Tensor:
    """Of each token after the first. The prompt's are 0, and cost no matmul."""
    hidden = model.model(ids, use_cache=False).last_hidden_state[:, :-1]
    labels = ids.masked_fill(~in_answer, -100)[:, 1:]
    return -flag_gems.linear_cross_entropy(hidden, model.lm_head.weight, labels, reduction="none")


def plain_log_probs(model: Any, ids: Tensor, in_answer: Tensor) -> Tensor:
    every = model(ids, use_cache=False).logits[:, :-1].log_softmax(-1)
    return every.gather(-1, ids[:, 1:, None])[..., 0] * in_answer[:, 1:]


def dpo(policy: Tensor, reference: Tensor, beta: float = 0.1) -> Tensor:
    """The batch holds the chosen answers, and then the rejected ones."""
    chosen, rejected = (policy - reference).sum(-1).chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def grpo(
    policy: Tensor, sampler: Tensor, reference: Tensor, rewards: Tensor, counted: Tensor, beta: float = 0.04
) -> Tensor:
    """The batch is one group of answers, drawn from `sampler`."""
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    ratio, drift = (policy - sampler).exp(), reference - policy
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return ((beta * (drift.exp() - drift - 1) - gain) * counted).sum() / counted.sum()


def losses_and_gradients(log_probs: LogProbs, policy: Any, reference: Any, ids: Tensor) -> list[Tensor]:
    in_answer = (torch.arange(ids.shape[1], device=ids.device) >= 10).expand_as(ids)
    rewards = (ids % 2).float().mean(1)
    with torch.no_grad():
        frozen = log_probs(reference, ids, in_answer)
    own = log_probs(policy, ids, in_answer)
    results = []
    for loss in (dpo(own, frozen), grpo(own, own.detach(), frozen, rewards, in_answer[:, 1:])):
        results += [loss, *torch.autograd.grad(loss, list(policy.parameters()), retain_graph=True)]
    return results


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.device(flag_gems.device):
        policy, ids = LlamaForCausalLM(LlamaConfig(vocab_size=200, **sizes)), torch.randint(200, (4, 16))
    reference = copy.deepcopy(policy)
    torch.nn.init.normal_(reference.lm_head.weight, std=0.05)

    wanted = losses_and_gradients(plain_log_probs, policy, reference, ids)
    got = losses_and_gradients(fused_log_probs, policy, reference, ids)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)
    print("DPO's and GRPO's losses and gradients match those from whole logits.")
    flag_gems.report()


if __name__ == "__main__":
    main()
