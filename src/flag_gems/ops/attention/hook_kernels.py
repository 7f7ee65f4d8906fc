# mypy: allow-untyped-defs, allow-incomplete-defs
"""Where a user's hooks are called. `hooks.Hooks.bind` puts them in place of the first four functions.

A hook also runs on hidden and padded places, where it may give anything. None of that reaches a result.
"""

import triton
import triton.language as tl


@triton.jit
def score_mod(score, batch, head, q_idx, kv_idx):
    return score


@triton.jit
def score_mod_grad(score, batch, head, q_idx, kv_idx):
    return 1.0


@triton.jit
def mask_mod(batch, head, q_idx, kv_idx):
    return True


@triton.jit
def prob_mod(batch, head, q_idx, kv_idx):
    return 1.0


@triton.jit
def hooked_scores(scores, batch, head, positions, cols, SCORE_MOD: tl.constexpr, MASK_MOD: tl.constexpr):
    if SCORE_MOD:
        scores, _ = tl.broadcast(tl.cast(score_mod(scores, batch, head, positions, cols), tl.float32), scores)
    if MASK_MOD:
        scores = tl.where(mask_mod(batch, head, positions, cols), scores, float("-inf"))
    return scores


@triton.jit
def times_prob_mod(x, p, batch, head, positions, cols):
    return tl.where(p == 0, 0.0, x * tl.cast(prob_mod(batch, head, positions, cols), tl.float32))


@triton.jit
def times_score_mod_grad(ds, scores, batch, head, positions, cols):
    factor = tl.cast(score_mod_grad(scores, batch, head, positions, cols), tl.float32)
    return tl.where(ds == 0, 0.0, ds * factor)
