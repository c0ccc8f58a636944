"""Draws a step's tokens. Every row is treated alone, so neighbours cannot change it."""

import torch
from torch import Tensor

from pdserve.kernels.interface import Kernels
from pdserve.sampling.params import Draw, Token, uniform


def sample(kernels: Kernels, logits: Tensor, draws: list[Draw]) -> list[Token]:
    """Logprobs are the model's own: before penalties, bias, temperature and filters."""
    if not draws:
        return []
    shaped = logits
    if len(draws) != len(logits) or any(map(_reshapes, draws)):
        shaped = logits[[draw.row for draw in draws]]
        for row, draw in zip(shaped, draws, strict=True):
            _reshape(row, draw)
    settings = [
        (p.temperature, p.top_k, p.top_p, p.min_p, uniform(seed, choice, length))
        for _, p, seed, choice, length, _, _ in draws
    ]
    ids = kernels.sample(shaped, torch.tensor(settings, dtype=torch.float64)).tolist()
    return [_describe(token, logits, draw) for token, draw in zip(ids, draws, strict=True)]


def _reshapes(draw: Draw) -> bool:
    p = draw.params
    return bool(p.penalizes or p.logit_bias or draw.length - draw.prompt_length < p.min_new_tokens)


def _reshape(row: Tensor, draw: Draw) -> None:
    p, output = draw.params, draw.tokens[draw.prompt_length :]
    if p.repetition_penalty != 1:
        seen = torch.tensor(draw.tokens)
        penalty = max(p.repetition_penalty, 1e-30)  # any less would overflow float32
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if output and (p.frequency_penalty or p.presence_penalty):
        repeated, counts = torch.tensor(output).unique(return_counts=True)
        row[repeated] -= counts * p.frequency_penalty + p.presence_penalty
    if p.logit_bias:
        ids, biases = zip(*p.logit_bias, strict=True)
        row[list(ids)] += torch.tensor(biases)
    if draw.length - draw.prompt_length < p.min_new_tokens:
        row[list(p.stop_token_ids)] = -torch.inf


def _describe(token: int, logits: Tensor, draw: Draw) -> Token:
    if draw.params.top_logprobs is None or token < 0:
        return Token(token)
    logprobs = logits[draw.row].log_softmax(0)
    values, ids = logprobs.topk(draw.params.top_logprobs)
    return Token(token, float(logprobs[token]), tuple(zip(ids.tolist(), values.tolist(), strict=True)))
