"""Draws a step's tokens. Every row is treated alone, so neighbours cannot change it. Nothing waits for a device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import download, upload
from pdserve.kernels.interface import Batch, Kernels
from pdserve.sampling.logprobs import logprobs
from pdserve.sampling.params import Draw, Token, uniform


class Sample:
    """Logprobs are the model's own: before penalties, bias, temperature and filters."""

    def __init__(self, kernels: Kernels, logits: Tensor, draws: list[Draw], batch: Batch | None = None) -> None:
        """`batch` has the last token of any draw that was scheduled before that token was known."""
        self._logits, self._draws = logits, draws
        shaped, rows = logits, [draw.row for draw in draws]
        if rows != list(range(logits.shape[0])) or any(map(_reshapes, draws)):
            shaped = logits[self._send(rows)]
            self._penalize(shaped, batch)
            self._steer(shaped)
        settings = [
            (p.temperature, p.top_k, p.top_p, p.min_p, uniform(seed, choice, length))
            for _, p, seed, choice, length, *_ in draws
        ]
        self.ids = kernels.sample(shaped, torch.from_numpy(np.array(settings, np.float64)), self._masks())
        alike: defaultdict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
        for index, draw in enumerate(draws):
            if draw.params.top_logprobs is not None:
                alike[draw.params.top_logprobs, draw.params.logprob_ids].append(index)
        self._ids, self._scores = download(self.ids), [self._score(indexes) for indexes in alike.values()]

    def tokens(self) -> list[Token]:
        """Once the device has caught up."""
        tokens = [Token(token) for token in self._ids.tolist()]
        for indexes, top, *columns in self._scores:
            for index, ids, values in zip(indexes, *(column.tolist() for column in columns), strict=True):
                if (token := tokens[index].id) >= 0:
                    best = tuple(zip(ids[1:top], values[1:top], strict=True))
                    tokens[index] = Token(token, values[0], best, tuple(values[top:]))
        return tokens

    def _masks(self) -> Tensor | None:
        if not (width := max(len(draw.mask) for draw in self._draws)):
            return None
        packed = bytearray().join(draw.mask or b"\xff" * width for draw in self._draws)
        return upload(torch.frombuffer(packed, dtype=torch.int32).view(len(self._draws), -1), self._logits.device)

    def _score(self, indexes: list[int]) -> tuple[list[int], int, Tensor, Tensor]:
        own, rows = self._send([indexes, [self._draws[index].row for index in indexes]])
        params = self._draws[indexes[0]].params
        ids, values = logprobs(self._logits[rows], self.ids[own].clamp(min=0).long(), params)
        return indexes, 1 + (params.top_logprobs or 0), download(ids), download(values)

    def _penalize(self, shaped: Tensor, batch: Batch | None) -> None:
        """A token that is listed twice is given the same value twice."""
        flat, params = shaped.view(-1), [draw.params for draw in self._draws]
        if rows := [row for row, p in enumerate(params) if p.repetition_penalty != 1]:
            spots = self._history(rows, [0] * len(rows), batch)
            penalties = [max(p.repetition_penalty, 1e-30) for p in params]  # any less would overflow float32
            seen, penalty = flat[spots], self._send(penalties, np.float32)[spots // shaped.shape[1]]
            flat[spots] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if rows := [row for row, p in enumerate(params) if p.frequency_penalty or p.presence_penalty]:
            spots = self._history(rows, [self._draws[row].prompt_length for row in rows], batch)
            counts = torch.zeros_like(flat).scatter_add_(0, spots, flat.new_ones(len(spots)))[spots]
            costs = self._send([(p.frequency_penalty, p.presence_penalty) for p in params], np.float32)
            each, once = costs[spots // shaped.shape[1]].unbind(1)
            flat[spots] -= counts * each + once

    def _history(self, rows: list[int], starts: list[int], batch: Batch | None) -> Tensor:
        """Where these rows' tokens from these positions on lie in the flattened logits."""
        draws, vocab = self._draws, self._logits.shape[1]
        known = [np.array(draws[row].tokens[at:], np.int64) + row * vocab for row, at in zip(rows, starts, strict=True)]
        spots = self._send(np.concatenate(known))
        if late := [(row * vocab, draws[row].row) for row in rows if len(draws[row].tokens) < draws[row].length]:
            assert batch is not None
            offsets, outputs = self._send(late).unbind(1)
            spots = torch.cat([spots, offsets + batch.tokens[batch.outputs[outputs]].clamp(min=0)])
        return spots

    def _steer(self, shaped: Tensor) -> None:
        flat, vocab, draws = shaped.view(-1), shaped.shape[1], list(enumerate(self._draws))
        if biases := [(row * vocab + token, bias) for row, draw in draws for token, bias in draw.params.logit_bias]:
            spots, values = zip(*biases, strict=True)
            flat[self._send(spots)] += self._send(values, np.float32)
        if barred := [row * vocab + token for row, d in draws if _too_short(d) for token in d.params.stop_token_ids]:
            flat.index_fill_(0, self._send(barred), -torch.inf)

    def _send(self, values: Sequence[Any] | np.ndarray[Any, Any], dtype: type = np.int64) -> Tensor:
        return upload(torch.from_numpy(np.asarray(values, dtype)), self._logits.device)


def _reshapes(draw: Draw) -> bool:
    return bool(draw.params.penalizes or draw.params.logit_bias or _too_short(draw))


def _too_short(draw: Draw) -> bool:
    """A mask has seen to that already, as far as its grammar lets the text go on."""
    return not draw.mask and draw.length - draw.prompt_length < draw.params.min_new_tokens
