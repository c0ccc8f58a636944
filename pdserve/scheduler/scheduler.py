"""Continuous batching: each step decodes every running sequence, and prefills up to one chunk of prompt tokens.

A sequence is in one of three places:

    add ──────▶ waiting ── admission ──▶ running ──▶ finish
                   ▲                      │   ▲
                   └───── preemption ─────┘   │ start_received
    reserve ──▶ reserved ─────────────────────┘

For each step the engine calls `schedule`, runs the model, and then calls `complete_step` and `append_tokens`.
Steps complete in the order in which they were scheduled. `speculation/` describes steps with draft tokens.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from pdserve.config import WorkerConfig
from pdserve.ipc.request import FinishReason, PrefillStats, TokenOutput, Verification
from pdserve.sampling.params import SampledToken
from pdserve.scheduler import verification
from pdserve.scheduler.cache_manager import CacheManager
from pdserve.scheduler.fair_queue import FairQueue
from pdserve.scheduler.output import ScheduledSequence, SchedulerOutput
from pdserve.scheduler.policy import SchedulingPolicy
from pdserve.scheduler.sequence import Sequence
from pdserve.scheduler.speculation.grammar_drafts import MaskRequest, make_mask_request, record_verification
from pdserve.scheduler.speculation.model_proposer import ModelProposer
from pdserve.scheduler.speculation.ngram import NgramProposer
from pdserve.scheduler.speculation.proposer import Proposer
from pdserve.scheduler.speculation.settings import SpeculationSettings, max_drafter_tokens
from pdserve.state.layout import CacheGroup, Extent, StateLayout

DEFAULT_HEADROOM_TOKENS = WorkerConfig.num_reserved_decode_tokens


class _LongPrompt(NamedTuple):
    """A running prompt of many chunks, which is scheduled after the short prompts that may go before it."""

    sequence: Sequence
    kept_tokens: int  # the part of the step's token budget that they may not take


class Scheduler:
    """The scheduler of one replica."""

    def __init__(
        self,
        layout: StateLayout,
        chunk_size: int,
        max_running: int,
        *,
        overlap: bool = False,
        headroom: int = DEFAULT_HEADROOM_TOKENS,
        speculation: SpeculationSettings | None = None,
    ) -> None:
        """`chunk_size` is the most prompt tokens in a step, and `max_running` the most sequences that hold pages.

        With `overlap`, a step is scheduled while the one before it runs, and takes that one's tokens on the device.
        Admission leaves every sequence room to grow by `headroom` tokens.
        """
        self.chunk_size = chunk_size
        self.max_running = max_running
        self._pp_size = len(layout.stages)
        self._overlap = overlap
        self.max_steps_in_flight = self._pp_size + 1 if overlap else self._pp_size  # every pipeline stage has one

        self.cache_manager = CacheManager(layout, chunk_size * self.max_steps_in_flight, headroom)
        self.ledger = self.cache_manager.ledger

        self.waiting: FairQueue[Sequence] = FairQueue()  # within a priority, those that have run before come first
        self.running: list[Sequence] = []  # oldest first
        self.reserved: list[Sequence] = []  # hold pages for state that a peer is sending; never preempted
        self.policy = SchedulingPolicy(
            self.waiting, self.running, self.reserved, self.cache_manager, chunk_size, max_running
        )

        self.proposer = None if speculation is None else self._make_proposer(speculation)

        self._awaiting_mask: list[Sequence] = []  # need a grammar mask that nobody is computing yet
        self.counts: Counter[str] = Counter()  # totals for the metrics
        self._by_request: dict[int, list[Sequence]] = {}  # the unfinished sequences of each request
        self._to_preempt: list[Sequence] = []  # running, but preempted once no step in flight has any of them
        # With overlap, the sequences that sample in the last step, each with the index of its token among the samples.
        # The next step takes such a *future token* on the device, before this process has seen it.
        self._pending_samples: dict[Sequence, int] = {}
        # Likewise those whose drafts a step is drawing, each with its index there. The next step takes *future drafts*.
        self._pending_drafts: dict[Sequence, int] = {}

    def _make_proposer(self, settings: SpeculationSettings) -> Proposer:
        draft_cache = self.cache_manager.draft_cache
        if draft_cache is None:
            return NgramProposer(settings)
        return ModelProposer(settings, draft_cache, max_drafter_tokens(self.chunk_size, self.max_running))

    # Sequences come and go.

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence whose prompt this worker computes."""
        self.waiting.add(sequence, sequence.request)
        self._by_request[sequence.request.id] = [sequence]
        self._await_grammar_mask(sequence)

    def reserve(self, sequence: Sequence) -> list[Extent] | None:
        """Allocate pages for a sequence whose state another worker will send.

        Returns the extents that the sender must write, or None if the sequence has to wait.
        """
        holders = self.policy.page_holders()
        if len(holders) >= self.max_running or self.policy.waits_behind_local_work(sequence):
            return None
        wanted = self.cache_manager.allocate_for_receive(sequence, holders)
        if wanted is None:
            return None
        self.reserved.append(sequence)
        self._by_request[sequence.request.id] = [sequence]
        self.counts["cached_tokens"] += sequence.num_computed_tokens
        return wanted

    def start_received(self, sequence: Sequence) -> None:
        """Let a reserved sequence run, since all its state has arrived and been verified."""
        self.reserved.remove(sequence)
        self.running.append(sequence)
        self.cache_manager.advance(sequence, len(sequence.token_ids))
        sequence.prompt_logprob_rows = range(0)  # the sender has computed them
        if sequence.request.migration is not None:
            # A migration samples nothing. Its newest token has no state yet, and came with the request.
            sequence.token_ids.append(sequence.request.resumed_tokens[-1])
            self._prepare_next_token(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence, wherever it is, and free its pages."""
        sequence.finished = True
        if self.proposer is not None:
            self.proposer.on_finished(sequence)
        request_id = sequence.request.id
        siblings = [other for other in self._by_request.pop(request_id, ()) if other is not sequence]
        if siblings:
            self._by_request[request_id] = siblings
        if sequence.num_steps_in_flight:
            return  # they use its pages, so `complete_step` calls this again
        self.waiting.discard(sequence)
        if sequence in self._to_preempt:
            self._to_preempt.remove(sequence)
        if sequence.page_tables:
            if sequence in self.running:
                self.running.remove(sequence)
            elif sequence in self.reserved:
                self.reserved.remove(sequence)
        self.cache_manager.free(sequence)

    def sequences_of(self, request_id: int) -> list[Sequence]:
        """The unfinished sequences of a request."""
        return list(self._by_request.get(request_id, ()))

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """The tokens that this worker would have to compute for a new sequence."""
        return self.cache_manager.num_uncached_tokens(sequence)

    # Scheduling a step.

    def schedule(self, now: float) -> SchedulerOutput | None:
        """The next step, or None if there is nothing to compute. At most `max_steps_in_flight` may be incomplete."""
        if self._must_wait_for_last_step():
            return None
        drafting = self.schedule_drafting(now)
        if drafting is not None:
            return drafting
        self._preempt_marked()
        output = SchedulerOutput(scheduled_at=now)

        # Running sequences go first. Prompt tokens count against the budget, and decode tokens do not.
        token_budget, long_prompt = self._schedule_running(output)

        # A long prompt would fill the chunks of many steps, so short prompts of other request groups may go before it.
        # They get at most half of the budget.
        if long_prompt is not None:
            sequence = long_prompt.sequence
            token_budget -= self._admit_waiting(output, token_budget - long_prompt.kept_tokens, now, ahead_of=sequence)
            if sequence.page_tables:  # or it has been preempted meanwhile
                token_budget -= self._schedule_prefill(output, sequence, token_budget)

        # Waiting sequences get what is left.
        self._admit_waiting(output, token_budget, now)
        if not output.scheduled:
            return None

        # Drafts and snapshots come last, so that none takes a page that a sequence needs.
        if self.proposer is not None:
            max_drafts = self.proposer.settings.max_drafts_per_step(self.max_running)
            verification.add_drafts(output, self.cache_manager, max_drafts)
            verification.note_future_drafts(output, self._pending_drafts)
            self.proposer.add_catch_up(output)
        if CacheGroup.RECURRENT in self.ledger:
            self._add_snapshots(output)
        if self._overlap:
            self._pending_samples = _sample_indexes(output)
        return output

    def schedule_drafting(self, now: float) -> SchedulerOutput | None:
        """A step in which only the drafter runs, if any sequence that is about to decode would gain by drafts."""
        if self.proposer is None or not self.proposer.settings.has_drafter or self._must_wait_for_last_step():
            return None
        ready = [
            sequence
            for sequence in self.running
            if sequence.is_decoding and not sequence.num_steps_in_flight and self._can_run(sequence)
        ]
        output = self.proposer.schedule_drafting(ready, self._decode_batch_size)
        if output is None:
            return None
        output.scheduled_at = now
        for index, entry in enumerate(output.drafting):
            sequence = entry.sequence
            sequence.num_steps_in_flight += 1
            if self._overlap:
                self._pending_drafts[sequence] = index
            if self._overlap and sequence.request.grammar is None:
                sequence.draft_token_ids = [verification.UNKNOWN_DRAFT] * entry.num_drafts
            else:
                sequence.is_drafting = True
        return output

    @property
    def wants_draft_state(self) -> bool:
        """Whether a hand-over that is being granted should bring the drafter's state."""
        batch_size = math.ceil((len(self.running) + len(self.reserved)) / self._pp_size)
        return self.proposer is not None and self.proposer.wants_draft_state(batch_size)

    @property
    def _decode_batch_size(self) -> int:
        return max(1, math.ceil(len(self.running) / self._pp_size))

    def _must_wait_for_last_step(self) -> bool:
        """Whether a sequence would miss an overlapped step, which would halve its pace.

        That is so if its next step needs a grammar mask or is to draft, since those follow from the last step's output.
        After a step with drafts, even its position does. Only the step that verifies drafts need not wait for them.
        """
        if not self._overlap:
            return False
        if any(sequence.is_drafting for sequence in self._pending_drafts):
            return True
        going_on = [sequence for sequence in self._pending_samples if sequence.num_remaining_tokens > 1]
        if any(each.request.grammar or each.draft_token_ids for each in going_on):
            return True
        return self.proposer is not None and bool(going_on) and self.proposer.would_draft(going_on)

    def _schedule_running(self, output: SchedulerOutput) -> tuple[int, _LongPrompt | None]:
        """Schedule the running sequences, oldest first, except for the first long prompt.

        Returns the token budget that is left, and any such prompt.
        """
        token_budget = self.chunk_size
        decode_budget = self._max_decode_sequences()
        long_prompt: Sequence | None = None
        kept_tokens = 0
        for sequence in list(self.running):  # a copy, since preemption removes from it
            if not self._can_run(sequence):
                continue
            if sequence.is_decoding:
                if decode_budget and self._schedule_decode(output, sequence):
                    decode_budget -= 1
            elif long_prompt is None and self.policy.is_long_prompt(sequence):
                long_prompt = sequence
                kept_tokens = token_budget - token_budget // 2
            else:
                token_budget -= self._schedule_prefill(output, sequence, token_budget - kept_tokens)
        return token_budget, None if long_prompt is None else _LongPrompt(long_prompt, kept_tokens)

    def _max_decode_sequences(self) -> int:
        """The most that decode in one step. A pipeline spreads them evenly, so that every stage has a step."""
        if self._pp_size == 1:
            return self.max_running
        num_decoding = sum(1 for sequence in self.running if sequence.is_decoding)
        return math.ceil(num_decoding / self._pp_size)

    def _can_run(self, sequence: Sequence) -> bool:
        """Whether a step may take a sequence that was running when its scheduling began."""
        if not sequence.page_tables or sequence in self._to_preempt:  # it gives way to another
            return False
        return not (sequence.finished or sequence.paused or sequence.awaits_grammar_mask or sequence.is_drafting)

    # Decode.

    def _schedule_decode(self, output: SchedulerOutput, sequence: Sequence) -> bool:
        """Schedule one token of a running sequence, and return whether that was possible."""
        stop = sequence.num_launched_tokens + 1
        if stop > len(sequence.token_ids) and not self._can_take_future_token(sequence):
            return False
        if not self._allocate_or_preempt(sequence, stop):
            return False
        self._add_to_step(output, sequence, stop)
        return True

    def _can_take_future_token(self, sequence: Sequence) -> bool:
        """Whether the last step is sampling the sequence's next token, and the length limit allows one after it."""
        return (
            sequence.num_launched_tokens == len(sequence.token_ids)
            and sequence in self._pending_samples
            and sequence.num_remaining_tokens > 1
        )

    # Prefill.

    def _schedule_prefill(self, output: SchedulerOutput, sequence: Sequence, token_budget: int) -> int:
        """Schedule the next chunk of a running sequence's prompt, and return the tokens that it takes of the budget."""
        start = sequence.num_launched_tokens
        if start >= len(sequence.token_ids):
            self._schedule_decode(output, sequence)  # its last chunk is in flight
            return 0
        stop = self._chunk_stop(output, sequence, token_budget)
        if stop <= start or not self._allocate_or_preempt(sequence, stop):
            return 0
        self._add_to_step(output, sequence, stop)
        return stop - start

    def _chunk_stop(self, output: SchedulerOutput, sequence: Sequence, token_budget: int) -> int:
        """The position at which a prompt's next chunk ends."""
        start = sequence.num_launched_tokens
        stop = min(len(sequence.token_ids), start + token_budget)
        # Each logprob of the prompt takes a row of logits, and a step has only so many.
        logprob_rows = sequence.prompt_logprob_rows
        if logprob_rows and len(logprob_rows) > output.num_spare_logprob_rows:
            stop = min(stop, logprob_rows.start + output.num_spare_logprob_rows)
        # A chunk ends where the prompt parts from a cached one, so that its snapshot is taken there.
        if start < sequence.branch_point and CacheGroup.RECURRENT in self.ledger:
            stop = min(stop, sequence.branch_point)
        # Likewise where the next turn of a chat may part from it.
        if CacheGroup.RECURRENT in self.ledger and self.cache_manager.needs_turn_snapshot(sequence):
            turn_edge = self.cache_manager.turn_edge(sequence)
            if start < turn_edge:
                stop = min(stop, turn_edge)
        return stop

    # Admission.

    def _admit_waiting(
        self, output: SchedulerOutput, token_budget: int, now: float, ahead_of: Sequence | None = None
    ) -> int:
        """Admit waiting sequences for as long as they fit, and return the tokens that they take of the budget.

        With `ahead_of`, only those are admitted that may go before that long prompt.
        """
        num_tokens = 0
        num_forks = 0  # each further choice takes a sample, and the time of a step grows with its samples
        while num_tokens < token_budget and num_forks < self.max_running:
            sequence = self.policy.next_to_admit(output, ahead_of)
            if sequence is None:
                break
            holders = self.policy.page_holders()
            has_place = len(holders) < self.max_running
            if not has_place or not self.cache_manager.allocate_for_compute(sequence, holders, output):
                if self.preempt_for(self.policy.candidates()):
                    continue
                break
            self._start_running(sequence, now)

            stop = self._chunk_stop(output, sequence, token_budget - num_tokens)
            if not sequence.is_decoding:
                num_tokens += stop - sequence.num_launched_tokens
            if not sequence.num_output_tokens:
                num_forks += sequence.request.params.num_choices - 1
            self._add_to_step(output, sequence, stop)
        return num_tokens

    def _start_running(self, sequence: Sequence, now: float) -> None:
        """Move a sequence that has got its pages from `waiting` to `running`."""
        self.running.append(sequence)
        is_new_prompt = sequence.admitted_at is None and sequence.awaits_first_token
        if is_new_prompt:
            self.waiting.serve(sequence)
        else:
            self.waiting.discard(sequence)  # a fork or a preempted sequence costs its request group no turn
        if sequence.admitted_at is None:
            sequence.admitted_at = now
            sequence.num_cached_tokens = 0 if sequence.request.fake_transfer else sequence.num_computed_tokens
            self.counts["cached_tokens"] += sequence.num_cached_tokens if is_new_prompt else 0

    # Preemption.

    def _allocate_or_preempt(self, sequence: Sequence, stop: int) -> bool:
        """Give a running sequence pages for its tokens up to `stop`, by preempting others if the pool is full.

        Returns False if it must sit this step out: it was itself the victim, or the victim is in a step in flight.
        """
        while not self.cache_manager.grow(sequence, stop):
            victim, is_over_share = self.policy.victim_for_pages()
            if victim is None:
                return False
            if victim.num_steps_in_flight:
                if is_over_share and not self._to_preempt:
                    self._to_preempt.append(victim)  # it may be the older, and so enter every step first
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def preempt_for(self, newcomers: Iterable[Sequence], *, received: bool = False) -> bool:
        """Preempt sequences of request groups that hold more than their fair share, for newcomers that hold less.

        The newcomers come in the order in which they would be admitted, or reserved if they are to be `received`.
        Returns whether more pages are free now. Victims that are in a step give theirs up only at a later call.
        """
        if not self._to_preempt:
            self._to_preempt = self.policy.victims_for_newcomers(newcomers, received=received)
        return self._preempt_marked()

    @property
    def is_preempting(self) -> bool:
        """Whether it has chosen victims, which are still in a step."""
        return bool(self._to_preempt)

    def _preempt_marked(self) -> bool:
        """Preempt `_to_preempt` if none of them is in a step, and return whether that was so.

        They go all at once, or their own request group would be admitted again to the first pages that came free.
        """
        if not self._to_preempt or any(sequence.num_steps_in_flight for sequence in self._to_preempt):
            return False
        victims = self._to_preempt
        self._to_preempt = []
        for victim in victims:
            if not victim.paused:  # it may have begun to migrate meanwhile
                self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Take a running sequence's pages away. It later goes on from whatever the prefix cache still has."""
        self._requeue(sequence)
        self.counts["preemptions"] += 1
        sequence.num_preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        """Move a sequence from `running` to the front of `waiting`, and free its pages."""
        self.running.remove(sequence)
        if sequence in self._to_preempt:
            self._to_preempt.remove(sequence)
        self.waiting.add(sequence, sequence.request, at_front=True)
        self.cache_manager.free(sequence)

    # Filling in the output.

    def _add_to_step(self, output: SchedulerOutput, sequence: Sequence, stop: int) -> None:
        """Record that the step computes a sequence's tokens up to `stop`. It must have the pages."""
        num_known_tokens = len(sequence.token_ids)
        if stop > num_known_tokens:
            output.future_tokens[sequence] = self._pending_samples[sequence]

        logprob_rows = sequence.prompt_logprob_rows
        if logprob_rows and stop > logprob_rows.start:
            num_rows = stop - logprob_rows.start
            output.prompt_logprob_rows[sequence] = logprob_rows[:num_rows]
            sequence.prompt_logprob_rows = logprob_rows[num_rows:]

        if stop < num_known_tokens:
            num_samples = 0
        elif sequence.num_output_tokens:
            num_samples = 1
        else:
            num_samples = sequence.request.params.num_choices  # the end of a prompt samples for every choice
        choices = range(sequence.choice, sequence.choice + num_samples)

        output.scheduled.append(ScheduledSequence(sequence, sequence.num_launched_tokens, stop, choices, snapshot=None))
        sequence.num_launched_tokens = stop
        sequence.num_steps_in_flight += 1

    def _add_snapshots(self, output: SchedulerOutput) -> None:
        """Have the step save recurrent state for the prefix cache, wherever it passes a suitable page edge."""
        for index, entry in enumerate(output.scheduled):
            snapshot = self.cache_manager.allocate_snapshot(entry.sequence, entry.start, entry.stop)
            if snapshot is not None:
                output.scheduled[index] = entry._replace(snapshot=snapshot)

    # After the forward pass.

    def complete_step(self, output: SchedulerOutput) -> None:
        """Record that a step's state is in the KV cache. The tokens that it sampled follow through `append_tokens`."""
        self.ledger.release(output.copy_sources)
        verification.fill_future_drafts(output)
        if self.cache_manager.draft_cache is not None:
            for drafted in output.drafting:
                self.cache_manager.draft_cache.publish(drafted.sequence, drafted.stop)
        for entry in output.scheduled:
            sequence = entry.sequence
            sequence.num_steps_in_flight -= 1
            if not sequence.num_steps_in_flight:
                self._pending_samples.pop(sequence, None)
            self._count_computed_tokens(entry)
            self.cache_manager.complete(entry)
            if sequence.finished:
                self.finish(sequence)

    def complete_drafting(self, output: SchedulerOutput, drafts: list[list[int]]) -> None:
        """Give the sequences of a step from `schedule_drafting` their drafts."""
        draft_cache = self.cache_manager.draft_cache
        assert draft_cache is not None
        for entry, token_ids in zip(output.drafting, drafts, strict=True):
            sequence = entry.sequence
            sequence.num_steps_in_flight -= 1
            sequence.is_drafting = False
            sequence.draft_token_ids = token_ids
            self._pending_drafts.pop(sequence, None)
            draft_cache.publish(sequence, entry.stop)
            if sequence.finished:
                self.finish(sequence)
            elif token_ids:
                # A head has computed its drafts from hidden states of its own, and will again from the target's.
                if sequence.draft_state is not None and not draft_cache.is_head:
                    sequence.draft_state.unverified = token_ids[:-1]
                self._await_grammar_mask(sequence)

    def _count_computed_tokens(self, entry: ScheduledSequence) -> None:
        """Count the tokens that were computed again, and the prompt tokens that were computed for the first time."""
        sequence, start, stop = entry.sequence, entry.start, entry.stop - len(entry.draft_token_ids)
        if sequence.request.fake_transfer:
            return
        first_new = max(start, min(stop, sequence.max_computed_tokens))
        prompt_stop = min(stop, len(sequence.request.prompt))
        self.counts["recomputed_tokens"] += first_new - start
        self.counts["prefill_tokens"] += max(0, prompt_stop - first_new)

    def append_tokens(
        self, sequence: Sequence, tokens: list[SampledToken], prefill_stats: PrefillStats | None = None
    ) -> list[TokenOutput]:
        """Append a sampled token to a sequence, and finish it at a stop token or at its length limit.

        Every token takes this path, whichever worker sampled it. At the end of a prompt there is one token for each
        choice, and the sequence forks. Returns an output for each token, of which the first has the `prefill_stats`.
        """
        sequences = [sequence] if len(tokens) == 1 else self._fork(sequence, len(tokens))
        outputs = []
        for each, token in zip(sequences, tokens, strict=True):
            outputs.append(self._append_token(each, token, prefill_stats))
            prefill_stats = None
            self._prepare_next_token(each)
        return outputs

    def append_verified(self, entry: ScheduledSequence, tokens: list[SampledToken]) -> list[TokenOutput]:
        """Append the tokens of a step with drafts: those drafts that were right, and the token sampled after them.

        It must follow `complete_step` for every such entry, even with no tokens. Any after a stop token are dropped.
        """
        assert self.proposer is not None
        sequence = entry.sequence
        num_drafts = len(entry.draft_token_ids)
        outputs: list[TokenOutput] = []
        if tokens and not sequence.finished:
            record_verification(sequence, self.proposer, num_drafts, len(tokens) - 1)
        for index, token in enumerate(tokens):
            if sequence.finished:
                break
            if index:
                verification.keep_draft_state(entry, index - 1, self.cache_manager)
            outputs.append(self._append_token(sequence, token))
        verification.release_draft_state(entry, entry.start + max(1, len(outputs)), self.cache_manager)
        if not outputs:
            return []

        self._prepare_next_token(sequence)
        self.counts["spec_verify_steps"] += 1
        self.counts["spec_draft_tokens"] += num_drafts
        self.counts["spec_accepted_tokens"] += len(outputs) - 1
        outputs[0] = replace(outputs[0], verification=Verification(num_drafts, len(outputs) - 1))
        return outputs

    def _append_token(
        self, sequence: Sequence, token: SampledToken, prefill_stats: PrefillStats | None = None
    ) -> TokenOutput:
        sequence.token_ids.append(token.id)
        self.counts["generated_tokens"] += 1
        finish_reason = _finish_reason(sequence)
        if finish_reason:
            self.finish(sequence)
        request_id = sequence.request.id
        return TokenOutput(request_id, sequence.choice, token, finish_reason, prefill_stats, sequence.num_preemptions)

    def _prepare_next_token(self, sequence: Sequence) -> None:
        """Ask for the drafts and the grammar mask that follow from a sequence's new tokens, unless it has ended."""
        if sequence.finished:
            return
        if self.proposer is not None:
            sequence.draft_token_ids = []
            self.proposer.on_new_tokens(sequence, self._decode_batch_size)
        sequence.grammar_mask = b""
        self._await_grammar_mask(sequence)

    def _fork(self, sequence: Sequence, num_choices: int) -> list[Sequence]:
        """Turn a computed prompt into one sequence for each choice, and return them all.

        They go to the front of the queue, and start from the prefix cache: they share the prompt's full pages, and
        copy the pages that they will write to.
        """
        forks = [sequence.fork(choice) for choice in range(1, num_choices)]
        if not sequence.request.fake_transfer:
            self.cache_manager.prefix_matcher.cache_whole_prompt(sequence)
            draft_states = self.cache_manager.share_draft_state(sequence, num_choices)
            self._requeue(sequence)
            for each, draft_state in zip([sequence, *forks], draft_states, strict=True):
                each.draft_state = draft_state
        for fork in reversed(forks):
            self.waiting.add(fork, fork.request, at_front=True)
        self._by_request[sequence.request.id] += forks
        return [sequence, *forks]

    def _await_grammar_mask(self, sequence: Sequence) -> None:
        """Keep a sequence with a grammar out of steps until the masks for its next token and its drafts are known."""
        if sequence.request.grammar is not None:
            sequence.awaits_grammar_mask = True
            sequence.draft_masks = []
            self._awaiting_mask.append(sequence)

    def take_mask_requests(self) -> list[MaskRequest]:
        """What is to be computed for each sequence that has come to need a grammar mask since the last call."""
        requests = [make_mask_request(each, self.proposer, self._decode_batch_size) for each in self._awaiting_mask]
        self._awaiting_mask.clear()
        return requests


def _finish_reason(sequence: Sequence) -> FinishReason | None:
    """Why a sequence ends with its newest token, if it does."""
    if sequence.token_ids[-1] in sequence.request.params.stop_token_ids:
        return "stop"
    if sequence.num_remaining_tokens <= 0:
        return "length"
    return None


def _sample_indexes(output: SchedulerOutput) -> dict[Sequence, int]:
    """For each sequence that samples for one choice in a step, the index of its first token among the samples."""
    indexes = {}
    num_samples = 0
    for entry in output.scheduled:
        if len(entry.choices) == 1:
            indexes[entry.sequence] = num_samples
        num_samples += entry.num_samples
    return indexes
