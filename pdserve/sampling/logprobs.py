"""Logprobs of drawn tokens and of a prompt's own. Nothing waits for a device."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdserve.kernels.copies import download, upload
from pdserve.sampling.params import SamplingParams, Scoring

SLAB_ROWS = 16  # bounds the memory beside the logits


def logprobs(logits: Tensor, chosen: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Ids and values. A row has the chosen token, then the likeliest, then those that are asked for."""
    every = logits.log_softmax(1)
    columns = [chosen[:, None], every.topk(params.top_logprobs or 0).indices]
    if params.logprob_ids:
        columns.append(upload(torch.tensor(params.logprob_ids), logits.device).expand(len(logits), -1))
    ids = torch.cat(columns, 1)
    return ids, every.gather(1, ids)


def score(logits: Tensor, scoring: Scoring) -> Callable[[], bytes]:
    """Call the result once the device has caught up. It gives packed `SCORE`s."""
    rows, tokens = logits[scoring.row :][: len(scoring.tokens)], upload(torch.tensor(scoring.tokens), logits.device)
    slabs = zip(rows.split(SLAB_ROWS), tokens.split(SLAB_ROWS), strict=True)
    ids, values = map(torch.cat, zip(*(logprobs(*slab, scoring.params) for slab in slabs), strict=True))
    packed = download(torch.stack([ids.int(), values.view(torch.int32)], 2))
    return lambda: packed.numpy().tobytes()
