"""The top-k and top-p filters by FlashInfer. Its own samplers would draw their own random numbers."""

import numpy as np
import torch
from flashinfer.sampling import top_k_mask_logits, top_p_renorm_probs
from torch import Tensor

from pdserve.kernels.copies import upload


def apply_top_k_top_p(logits: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
    """The logits with -inf for what the two filters drop, and the parameters with those filters off."""
    temperature, top_k, top_p, _, _ = params.numpy().T
    vocab = logits.shape[1]
    by_k = (temperature > 0) & (top_k > 0) & (top_k < vocab)
    by_p = (temperature > 0) & (top_p < 1)
    if not by_k.any() and not by_p.any():
        return logits, params
    columns = np.where(by_k, top_k, vocab), np.where(by_p, top_p, 1), 1 / temperature.clip(1e-30, 1e30)
    counts, masses, sharpness = upload(torch.from_numpy(np.array(columns, np.float32)), logits.device)

    x = logits.nan_to_num(posinf=0.0)  # FlashInfer's searches are not made for NaN
    if by_k.any():
        x = top_k_mask_logits(x, counts.int())
    dropped = x == -torch.inf
    if by_p.any():
        probs = (x - x.amax(1, keepdim=True)).mul_(sharpness[:, None]).softmax(1)
        dropped |= (top_p_renorm_probs(probs, masses, is_deterministic=True) == 0) & (masses < 1)[:, None]

    rest = params.clone()
    rest[:, 1], rest[:, 2] = 0, 1
    return logits + torch.where(dropped, -torch.inf, 0.0), rest  # a sum, so that a broken row stays broken
