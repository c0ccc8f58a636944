"""Logprobs of drawn tokens and of a prompt's own. Nothing waits for a device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import download, upload
from pdserve.sampling.params import PromptLogprobRequest, SamplingParams
from pdserve.sampling.scratch import scratch

SLAB_ROWS = 16  # bounds the memory beside the logits


def gather_logprobs(logits: Tensor, chosen: Tensor, params: SamplingParams) -> Tensor:
    """`SCORE`s, as pairs of int32. A row has the chosen token, then the likeliest, then those that are asked for."""
    every = torch.log_softmax(logits, 1, out=scratch("logprobs", len(logits), logits))
    columns = [chosen[:, None], every.topk(params.top_logprobs or 0).indices]
    if params.logprob_ids:
        asked = torch.from_numpy(np.array(params.logprob_ids, np.int64))
        columns.append(upload(asked, logits.device).expand(len(logits), -1))
    ids = torch.cat(columns, 1)
    return torch.stack([ids.int(), every.gather(1, ids).view(torch.int32)], 2)


def compute_prompt_logprobs(logits: Tensor, scoring: PromptLogprobRequest) -> Callable[[], bytes]:
    """Call the result once the device has caught up. It gives packed `SCORE`s."""
    rows, tokens = logits[scoring.row :][: len(scoring.tokens)], upload(torch.tensor(scoring.tokens), logits.device)
    slabs = zip(rows.split(SLAB_ROWS), tokens.split(SLAB_ROWS), strict=True)
    packed = download(torch.cat([gather_logprobs(*slab, scoring.params) for slab in slabs]))
    return lambda: packed.numpy().tobytes()
