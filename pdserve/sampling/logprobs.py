"""Logprobs of sampled tokens and of a prompt's own tokens. Nothing waits for a device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import download, upload
from pdserve.sampling.inputs import PromptLogprobRequest
from pdserve.sampling.params import SamplingParams
from pdserve.sampling.scratch import scratch

SLAB_ROWS = 16  # rows of logits that are worked on at once, which bounds the memory beside the logits


def gather_logprobs(logits: Tensor, chosen: Tensor, params: SamplingParams) -> Tensor:
    """For each row of logits: the logprobs of its chosen token, of the likeliest tokens, and of `params.logprob_ids`.

    The result is int32, of shape (row, logprob, 2), and its bytes are `PACKED_LOGPROB`s.
    """
    logprobs = torch.log_softmax(logits, 1, out=scratch("logprobs", len(logits), logits))
    columns = [chosen[:, None], logprobs.topk(params.top_logprobs or 0).indices]
    if params.logprob_ids:
        requested = torch.from_numpy(np.array(params.logprob_ids, np.int64))
        columns.append(upload(requested, logits.device).expand(len(logits), -1))
    token_ids = torch.cat(columns, 1)
    return torch.stack([token_ids.int(), logprobs.gather(1, token_ids).view(torch.int32)], 2)


def compute_prompt_logprobs(logits: Tensor, request: PromptLogprobRequest) -> Callable[[], bytes]:
    """Starts computing the packed logprobs of some prompt tokens. Call the result once the device has caught up."""
    rows = logits[request.logits_row :][: len(request.token_ids)]
    token_ids = upload(torch.tensor(request.token_ids), logits.device)
    slabs = zip(rows.split(SLAB_ROWS), token_ids.split(SLAB_ROWS), strict=True)
    packed = download(torch.cat([gather_logprobs(slab, chosen, request.params) for slab, chosen in slabs]))
    return lambda: packed.numpy().tobytes()
