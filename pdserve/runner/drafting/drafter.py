"""The drafter's part of a step: a pass over the tokens that it has not seen, and a further pass for each draft."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from pdserve.kernels.copies import upload_indices
from pdserve.kernels.interface import BatchLimits, LayerDone
from pdserve.layers.model import Model
from pdserve.runner.commands import DrafterInfo
from pdserve.runner.cuda_graphs import CudaGraphRunner
from pdserve.runner.drafting.draft_sampler import NO_DRAFT, DraftChain, DraftSampler, in_target_vocabulary
from pdserve.runner.drafting.forward import DraftForward
from pdserve.runner.input_batch import InputBatch
from pdserve.runner.input_packing import load_batch
from pdserve.runner.step_input import DrafterInput, StepInput
from pdserve.sampling.sampler import Sampler
from pdserve.state.layout import NUM_HIDDEN_STATES

ReadDrafts = Callable[[], list[list[int]]]
"""Gives the drafts of each of a step's sequences, once the device has caught up."""


class Drafter:
    """Runs a rank's shard of the drafter. It reads the page tables and sampling parameters that the target keeps."""

    def __init__(
        self, model: DraftForward, info: DrafterInfo, target: Model, input_batch: InputBatch, sampler: Sampler
    ) -> None:
        self._model = model
        self._input_batch = input_batch
        self._sampler = sampler
        self._kernels = target.kernels
        self._tp_group = target.parallel.tp_group
        self._vocab_size = target.vocab_size
        self._layers = sorted({layer for _, layer in info.state_specs})
        self._has_windows = any(spec.window for spec, _ in info.state_specs)
        # To stop early, the host must see each draft. And replicas that share experts must all run the same passes.
        self._may_stop = target.kernels.device.type == "cpu" and target.parallel.dp_group.size == 1
        self.cuda_graphs: CudaGraphRunner | None = None
        self.last_drafts: Tensor | None = None  # by sequence and depth, on the device of the rank that samples

    def capture_graphs(self, limits: BatchLimits) -> None:
        """From now on, passes over a few tokens of each sequence replay CUDA graphs. `limits` are the target's."""
        model = self._model
        self.cuda_graphs = CudaGraphRunner(self._kernels, model.forward, limits, model.vocab_size, is_drafter=True)

    def run(self, step: StepInput, layer_done: LayerDone | None) -> ReadDrafts:
        """Launches the drafter's passes, after the target's. A step in which it has no part must come here too."""
        self._model.prepare_first_pass(step)
        read_drafts: ReadDrafts = list
        if step.drafter is not None:
            read_drafts = self._run_passes(step, step.drafter)
        if layer_done is not None:
            for layer in self._layers:
                layer_done(layer)
        return read_drafts

    def _run_passes(self, step: StepInput, inputs: DrafterInput) -> ReadDrafts:
        columns = zip(inputs.seq_ids, inputs.seq_lens, inputs.num_drafts, inputs.min_confidences, strict=True)
        chains = [DraftChain(index, *entry) for index, entry in enumerate(columns) if inputs.num_drafts[index]]
        draft_sampler = None
        if step.sampling is not None and step.drafter_only:
            draft_sampler = DraftSampler(self._sampler, inputs, step.sampling.grammar_masks, self._kernels.device)

        logits = self._first_pass(inputs, chains)
        for depth in range(inputs.num_passes):
            token_ids = self._draw(draft_sampler, logits, chains, depth)
            if depth + 1 == inputs.num_passes:
                break
            rows = self._rows_that_go_on(chains, token_ids, depth + 1)
            if not rows and self._may_stop:
                break
            chains = [chains[row] for row in rows]
            logits = self._next_pass(chains, upload_indices(rows, self._kernels.device), token_ids, depth + 1)

        if draft_sampler is None:
            return list
        self.last_drafts = draft_sampler.on_device
        draft_sampler.download()
        return draft_sampler.drafts

    def _first_pass(self, inputs: DrafterInput, chains: list[DraftChain]) -> Tensor:
        """Computes the given tokens, and logits only for the sequences that draw drafts."""
        ends = list(accumulate(inputs.query_lens))
        tokens = StepInput(
            seq_ids=inputs.seq_ids,
            query_lens=inputs.query_lens,
            seq_lens=inputs.seq_lens,
            input_ids=inputs.input_ids,
            logits_indices=[ends[chain.index] - 1 for chain in chains],
        )
        return self._forward(tokens)

    def _next_pass(self, chains: list[DraftChain], rows: Tensor, token_ids: Tensor, num_drawn: int) -> Tensor:
        """Computes each chain's last draft, which is at its entry of `rows` in `token_ids`."""
        tokens = StepInput(
            seq_ids=[chain.seq_id for chain in chains],
            query_lens=[1] * len(chains),
            seq_lens=[chain.seq_len + num_drawn for chain in chains],
            input_ids=[0] * len(chains),
            logits_indices=list(range(len(chains))),
        )
        self._model.prepare_next_pass(rows)
        return self._forward(tokens, token_ids.index_select(0, rows))

    def _forward(self, tokens: StepInput, input_ids: Tensor | None = None) -> Tensor:
        """One forward pass. `input_ids` are on the device, and take the place of those in `tokens`."""
        columns = self._input_batch.build_for_drafter(tokens, windowed=self._has_windows)
        graphs = self.cuda_graphs
        if graphs is not None and not (graphs.fits(columns) and max(tokens.query_lens) <= NUM_HIDDEN_STATES):
            graphs = None  # it catches up in bulk
        batch = load_batch(columns, self._model.forward, self._kernels) if graphs is None else graphs.load(columns)
        if input_ids is not None:
            batch.input_ids[: len(input_ids)] = input_ids
        if graphs is None:
            return self._model.forward(batch, None)
        return graphs.replay(batch)[: len(tokens.logits_indices)]

    def _draw(self, draft_sampler: DraftSampler | None, logits: Tensor, chains: list[DraftChain], depth: int) -> Tensor:
        """Each chain's next draft. The rank that samples gives it to the others, unless no pass will take it."""
        if draft_sampler is None or not chains:
            token_ids = torch.zeros(len(chains), dtype=torch.int32, device=self._kernels.device)
        else:
            logits = in_target_vocabulary(logits, self._vocab_size, self._model.target_token_ids)
            token_ids = draft_sampler.draw(logits, chains, depth, self._model.lookahead, self._may_stop)
        if any(depth + 1 < chain.num_drafts for chain in chains):
            self._tp_group.broadcast(token_ids)
        return token_ids

    def _rows_that_go_on(self, chains: list[DraftChain], token_ids: Tensor, num_drawn: int) -> list[int]:
        """Which of the chains draw a further draft."""
        rows = [row for row, chain in enumerate(chains) if num_drawn < chain.num_drafts]
        if not self._may_stop:
            return rows
        drawn = token_ids.tolist()
        return [row for row in rows if drawn[row] != NO_DRAFT]
