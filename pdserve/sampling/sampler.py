"""Draws a step's tokens. Every row is treated alone, so neighbours cannot change it. Nothing waits for a device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import download, upload
from pdserve.kernels.interface import ForwardBatch, Kernels
from pdserve.sampling.logprobs import SLAB_ROWS, gather_logprobs
from pdserve.sampling.params import SampledToken, SampleRequest, keyed_uniform
from pdserve.sampling.scratch import scratch

BIAS = np.dtype([("token", "<i4"), ("bias", "<f4")])  # as `SCORE` packs it
LONG_BIAS = 1024  # entries, from which an operation for each row costs less than listing them again for each


class SampledBatch:
    """Logprobs are the model's own: before penalties, bias, temperature and filters."""

    def __init__(
        self, kernels: Kernels, logits: Tensor, draws: list[SampleRequest], batch: ForwardBatch | None = None
    ) -> None:
        """`batch` has the last token of any draw that was scheduled before that token was known."""
        self._logits, self._draws = logits, draws
        shaped, rows = logits, [draw.row for draw in draws]
        if rows != list(range(logits.shape[0])) or any(map(_reshapes, draws)):
            shaped = torch.index_select(logits, 0, self._send(rows), out=scratch("shaped", len(rows), logits))
            self._penalize(shaped, batch)
            self._bias(shaped)
            self._bar_stops(shaped)
        settings = [
            (p.temperature, p.top_k, p.top_p, p.min_p, keyed_uniform(seed, choice, length))
            for _, p, seed, choice, length, *_ in draws
        ]
        self.ids = kernels.sample(shaped, torch.from_numpy(np.array(settings, np.float64)), self._masks())
        alike: defaultdict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
        for index, draw in enumerate(draws):
            if draw.params.top_logprobs is not None:
                alike[draw.params.top_logprobs, draw.params.logprob_ids].append(index)
        self._ids, self._scores = download(self.ids), [self._score(indexes) for indexes in alike.values()]

    def tokens(self) -> list[SampledToken]:
        """Once the device has caught up."""
        tokens = [SampledToken(token) for token in self._ids.tolist()]
        for indexes, scores in self._scores:
            for index, row in zip(indexes, scores.numpy(), strict=True):
                if tokens[index].id >= 0:
                    tokens[index] = SampledToken.unpack(row.tobytes(), self._draws[index].params)
        return tokens

    def _masks(self) -> Tensor | None:
        if not (width := max(len(draw.mask) for draw in self._draws)):
            return None
        packed = bytearray().join(draw.mask or b"\xff" * width for draw in self._draws)
        return upload(torch.frombuffer(packed, dtype=torch.int32).view(len(self._draws), -1), self._logits.device)

    def _score(self, indexes: list[int]) -> tuple[list[int], Tensor]:
        """The logprobs of draws that ask for the same ones."""
        own, rows = self._send([indexes, [self._draws[index].row for index in indexes]])
        params, chosen = self._draws[indexes[0]].params, self.ids[own].clamp(min=0).long()
        slab_rows = SLAB_ROWS if self._logits.is_cpu else len(indexes)  # on a device, launches cost more than memory
        scores = []
        for slab, tokens in zip(rows.split(slab_rows), chosen.split(slab_rows), strict=True):
            logits = torch.index_select(self._logits, 0, slab, out=scratch("scored", len(slab), self._logits))
            scores.append(gather_logprobs(logits, tokens, params))
        return indexes, download(torch.cat(scores))

    def _penalize(self, shaped: Tensor, batch: ForwardBatch | None) -> None:
        """A token that is listed twice is given the same value twice."""
        flat, params = shaped.view(-1), [draw.params for draw in self._draws]
        if rows := [row for row, p in enumerate(params) if p.repetition_penalty != 1]:
            spots = self._history(rows, [0] * len(rows), batch)
            penalties = [max(p.repetition_penalty, 1e-30) for p in params]  # any less would overflow float32
            seen, penalty = flat[spots], self._send(penalties, np.float32)[spots // shaped.shape[1]]
            flat[spots] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if rows := [row for row, p in enumerate(params) if p.frequency_penalty or p.presence_penalty]:
            spots = self._history(rows, [self._draws[row].prompt_length for row in rows], batch)
            tally = scratch("counts", len(shaped), shaped).view(-1).index_fill_(0, spots, 0)
            counts = tally.scatter_add_(0, spots, flat.new_ones(len(spots)))[spots]
            costs = self._send([(p.frequency_penalty, p.presence_penalty) for p in params], np.float32)
            each, once = costs[spots // shaped.shape[1]].unbind(1)
            flat[spots] -= counts * each + once

    def _history(self, rows: list[int], starts: list[int], batch: ForwardBatch | None) -> Tensor:
        """Where these rows' tokens from these positions on lie in the flattened logits."""
        draws, vocab = self._draws, self._logits.shape[1]
        known = [np.array(draws[row].tokens[at:], np.int64) + row * vocab for row, at in zip(rows, starts, strict=True)]
        spots = self._send(np.concatenate(known))
        if late := [(row * vocab, draws[row].row) for row in rows if len(draws[row].tokens) < draws[row].length]:
            assert batch is not None
            offsets, outputs = self._send(late).unbind(1)
            spots = torch.cat([spots, offsets + batch.input_ids[batch.logits_indices[outputs]].clamp(min=0)])
        return spots

    def _bias(self, shaped: Tensor) -> None:
        rows_by_bias: defaultdict[bytes, list[int]] = defaultdict(list)
        for row, draw in enumerate(self._draws):
            if packed := draw.params.packed_bias:
                rows_by_bias[packed].append(row)
        spots, values = [], []
        for packed, rows in rows_by_bias.items():
            entries = np.frombuffer(packed, BIAS)
            if len(entries) >= LONG_BIAS:
                tokens, biases = self._send(entries["token"]), self._send(entries["bias"].copy(), np.float32)
                for row in rows:
                    shaped[row].index_add_(0, tokens, biases)
            else:
                spots.append(self._spots(rows, entries["token"]))
                values.append(np.tile(entries["bias"], len(rows)))
        if spots:
            flat = shaped.view(-1)
            flat.index_add_(0, self._send(np.concatenate(spots)), self._send(np.concatenate(values), np.float32))

    def _bar_stops(self, shaped: Tensor) -> None:
        """In the rows that have not reached their minimum length."""
        rows_by_stops: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for row, draw in enumerate(self._draws):
            if _too_short(draw) and draw.params.stop_token_ids:
                rows_by_stops[draw.params.stop_token_ids].append(row)
        if spots := [self._spots(rows, np.array(stops)) for stops, rows in rows_by_stops.items()]:
            shaped.view(-1).index_fill_(0, self._send(np.concatenate(spots)), -torch.inf)

    def _spots(self, rows: list[int], tokens: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Where these tokens of each of these rows lie in the flattened logits."""
        starts = np.array(rows, np.int64) * self._logits.shape[1]
        return np.ravel(starts[:, None] + tokens)

    def _send(self, values: Sequence[Any] | np.ndarray[Any, Any], dtype: type = np.int64) -> Tensor:
        return upload(torch.from_numpy(np.asarray(values, dtype)), self._logits.device)


def _reshapes(draw: SampleRequest) -> bool:
    return bool(draw.params.has_penalties or draw.params.logit_bias or _too_short(draw))


def _too_short(draw: SampleRequest) -> bool:
    """A mask has seen to that already, as far as its grammar lets the text go on."""
    return not draw.mask and draw.length - draw.prompt_length < draw.params.min_new_tokens
