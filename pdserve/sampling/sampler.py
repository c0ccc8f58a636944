"""Samples a step's tokens. Every row is treated alone, so neighbours cannot change it. Nothing waits for a device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pdserve.kernels.copies import download, upload, upload_indices
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels, apply_token_bitmask
from pdserve.sampling.inputs import NewSampledSequence, SamplingInput
from pdserve.sampling.logits_processors import InputTokens, SampleRequest, StepLogits, make_logits_processors
from pdserve.sampling.logprobs import SLAB_ROWS, gather_logprobs
from pdserve.sampling.params import SampledToken, SamplingParams, keyed_uniform
from pdserve.sampling.scratch import scratch


class _Logprobs(NamedTuple):
    """The packed logprobs of the samples that ask for the same ones, a row for each."""

    params: SamplingParams
    sample_indices: list[int]
    rows: Tensor


class SampledBatch:
    """A step's sampled tokens, which the device may still be computing. `token_ids` stays on the device."""

    def __init__(self, token_ids: Tensor, logprobs: list[_Logprobs]) -> None:
        self.token_ids = token_ids
        self._host_token_ids = download(token_ids)
        self._logprobs = logprobs

    def tokens(self) -> list[SampledToken]:
        """Call this once the device has caught up."""
        tokens = [SampledToken(token_id) for token_id in self._host_token_ids.tolist()]
        for params, sample_indices, rows in self._logprobs:
            for index, row in zip(sample_indices, rows.numpy(), strict=True):
                if tokens[index].id >= 0:
                    tokens[index] = SampledToken.unpack(row.tobytes(), params)
        return tokens


class Sampler:
    """Turns logits into tokens, and keeps each sequence's sampling parameters from its first sample until `forget`."""

    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        """There is memory for `max_rows` rows of logits at once, enough for all the sequences and drafts of a step."""
        self._kernels = kernels
        self._max_rows = max_rows
        self.processors = make_logits_processors(kernels.device)
        self.sequences: dict[int, NewSampledSequence] = {}

    def sample(self, logits: Tensor, inputs: SamplingInput, batch: ForwardBatch) -> SampledBatch | None:
        """Samples a token for each choice of each sequence, and after each draft, in their order. None if none does.

        `batch` is the one that the logits were computed from.
        """
        self.update(inputs)
        requests = self._requests(inputs)
        if not requests:
            return None
        processed = self.process_logits(logits, requests, InputTokens(batch.input_ids, batch.logits_indices))

        if all(request.num_choices == 1 for request in requests):
            samples = requests
            token_ids = self.draw(processed, samples)
        else:
            samples, token_ids = self._sample_choices(processed, requests)
        return SampledBatch(token_ids, self._logprobs(logits, samples, token_ids))

    def forget(self, seq_ids: Sequence[int]) -> None:
        """Drops all that it keeps of these sequences. Those that never sampled are ignored."""
        for seq_id in seq_ids:
            self.sequences.pop(seq_id, None)
        for processor in self.processors:
            processor.forget(seq_ids)

    def update(self, inputs: SamplingInput) -> None:
        """Takes what a step says of new sequences and accepted drafts. Only a step that never calls `sample` must."""
        for sequence in inputs.new_sequences:
            if sequence.logit_bias_index is not None:
                params = replace(sequence.params, logit_bias=inputs.logit_biases[sequence.logit_bias_index])
                sequence = replace(sequence, params=params)
            for processor in self.processors:
                processor.add_sequence(sequence)
            self.sequences[sequence.seq_id] = replace(sequence, history=[])  # the processors have taken what they need
        for seq_id, token_ids in inputs.accepted_drafts.items():
            for processor in self.processors:
                processor.extend_history(self.sequences[seq_id], token_ids)

    def draft_request(self, seq_id: int, logits_row: int, position: int, mask: bytes, num_drafts: int) -> SampleRequest:
        """A drafter's request, after so many drafts. Neither they nor the token before them enter the history."""
        kept = self.sequences[seq_id]
        known = (seq_id, kept.params, kept.seed, kept.choice, kept.num_prompt_tokens)
        return SampleRequest(*known, logits_row, position, num_choices=1, grammar_mask=mask, num_drafts=num_drafts + 1)

    def _requests(self, inputs: SamplingInput) -> list[SampleRequest]:
        """Joins the step's columns with what is kept of each sequence."""
        requests = []
        columns = zip(inputs.seq_ids, inputs.logits_rows, inputs.positions, inputs.num_choices, strict=True)
        for seq_id, logits_row, position, num_choices in columns:
            kept = self.sequences[seq_id]
            mask = inputs.grammar_masks.get(seq_id, b"")
            request = SampleRequest(
                seq_id,
                kept.params,
                kept.seed,
                kept.choice,
                kept.num_prompt_tokens,
                logits_row,
                position,
                num_choices,
                mask,
            )
            requests.append(request)
            if seq_id in inputs.num_drafts:
                masks = inputs.draft_masks.get(seq_id) or [b""] * inputs.num_drafts[seq_id]
                requests += [request.after_drafts(count, mask) for count, mask in enumerate(masks, 1)]
        return requests

    def process_logits(self, logits: Tensor, requests: list[SampleRequest], inputs: InputTokens) -> Tensor:
        """A row for each request, after all logits processors. The model's own logits stay as they are."""
        pending = []
        for processor in self.processors:
            requests_by_row = {row: request for row, request in enumerate(requests) if processor.applies_to(request)}
            if requests_by_row:
                pending.append((processor, requests_by_row))
        if not pending and [request.logits_row for request in requests] == list(range(logits.shape[0])):
            return logits
        copied = StepLogits(logits, requests, inputs)
        for processor, requests_by_row in pending:
            processor.apply(copied, requests_by_row)
        return copied.values[: len(requests)]

    def _sample_choices(self, processed: Tensor, requests: list[SampleRequest]) -> tuple[list[SampleRequest], Tensor]:
        """Samples where a prompt has several choices. Returns a request for each choice, and their token ids."""
        samples = []
        rows = []
        for row, request in enumerate(requests):
            for choice in range(request.choice, request.choice + request.num_choices):
                samples.append(request._replace(choice=choice, num_choices=1))
                rows.append(row)

        # Each choice takes a copy of its prompt's row, so they are sampled in slabs that there is memory for.
        token_ids = []
        for start in range(0, len(samples), self._max_rows):
            slab = slice(start, start + self._max_rows)
            copies = scratch("temporary", len(rows[slab]), processed)
            torch.index_select(processed, 0, self._upload(rows[slab]), out=copies)
            token_ids.append(self.draw(copies, samples[slab]))
        return samples, torch.cat(token_ids)

    def draw(self, logits: Tensor, samples: list[SampleRequest]) -> Tensor:
        """One token id for each row, under its grammar mask, temperature, top-k, top-p and min-p."""
        settings = []
        for sample in samples:
            params = sample.params
            uniform = keyed_uniform(sample.seed, sample.choice, sample.position)
            settings.append((params.temperature, params.top_k, params.top_p, params.min_p, uniform))
        return self._kernels.sample(logits, torch.from_numpy(np.array(settings, np.float64)), self._bitmask(samples))

    def probabilities(self, logits: Tensor, samples: list[SampleRequest], token_ids: Tensor) -> list[float]:
        """How likely each drawn token was, at its temperature, which is 1 if greedy. It waits for the device."""
        logits = apply_token_bitmask(logits, self._bitmask(samples))
        temperatures = [[sample.params.temperature or 1.0] for sample in samples]
        if any(temperature != [1.0] for temperature in temperatures):
            logits = torch.div(logits, logits.new_tensor(temperatures), out=scratch("temporary", len(logits), logits))
        probabilities = torch.softmax(logits, 1, out=scratch("selected", len(logits), logits))
        return [probabilities[row, token_id].item() for row, token_id in enumerate(token_ids.tolist())]

    def _bitmask(self, samples: list[SampleRequest]) -> Tensor | None:
        """The grammar masks as rows of int32, with all tokens allowed for a sample that has none. None if none has."""
        mask_bytes = max(len(sample.grammar_mask) for sample in samples)
        if not mask_bytes:
            return None
        allow_all = b"\xff" * mask_bytes
        packed = bytearray().join(sample.grammar_mask or allow_all for sample in samples)
        return upload(torch.frombuffer(packed, dtype=torch.int32).view(len(samples), -1), self._kernels.device)

    def _logprobs(self, logits: Tensor, samples: list[SampleRequest], token_ids: Tensor) -> list[_Logprobs]:
        """The logprobs that samples ask for. They are the model's own: before all processors and filters."""
        alike: defaultdict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
        for index, sample in enumerate(samples):
            if sample.params.top_logprobs is not None:
                alike[sample.params.top_logprobs, sample.params.logprob_ids].append(index)

        slab_rows = SLAB_ROWS if logits.is_cpu else self._max_rows  # on a device, launches cost more than memory
        results = []
        for indices in alike.values():
            params = samples[indices[0]].params
            own_indices, logits_rows = self._upload([indices, [samples[index].logits_row for index in indices]])
            chosen = token_ids[own_indices].clamp(min=0).long()
            slabs = []
            for rows, slab_chosen in zip(logits_rows.split(slab_rows), chosen.split(slab_rows), strict=True):
                copies = torch.index_select(logits, 0, rows, out=scratch("selected", len(rows), logits))
                slabs.append(gather_logprobs(copies, slab_chosen, params))
            results.append(_Logprobs(params, indices, download(torch.cat(slabs))))
        return results

    def _upload(self, indices: list[int] | list[list[int]]) -> Tensor:
        return upload_indices(indices, self._kernels.device)
