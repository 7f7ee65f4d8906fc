import torch
from torch import Tensor


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    if not slots.numel():
        return
    # Selecting the kept tokens would wait for the device, so a skipped one repeats a kept one's write.
    kept = slots >= 0
    tokens = torch.where(kept, torch.arange(slots.shape[0], device=slots.device), kept.int().argmax())
    slots = slots[tokens].clamp(min=0)
    for new, cache in ((key, key_cache), (value, value_cache)):
        place = (slots // cache.shape[1], slots % cache.shape[1])
        cache[place] = torch.where(kept[tokens, None, None], new[tokens], cache[place])
