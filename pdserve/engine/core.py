"""Every decision that a replica takes, in one pure object: it gets events with their time, and gives out actions.

A step is `schedule`, and once the ranks have run it `update_from_output`. `EngineLoop.step` in `loop.py` calls both.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile

from pdserve.errors import ABORTED, PREFILLED_LOCALLY, Failure
from pdserve.handover.protocol.actions import Action
from pdserve.handover.protocol.grants import count_pages
from pdserve.handover.protocol.receiver import Receiver
from pdserve.handover.protocol.sender import Sender
from pdserve.ipc.messages import (
    INTER_TOKEN_BUCKETS,
    CacheGroupUsage,
    Cancel,
    CoreCommand,
    Drain,
    FlushCache,
    Pause,
    Reject,
    ReplicaLoad,
    SwitchRole,
)
from pdserve.ipc.request import EngineRequest, MigrationEvent, PrefillStats, RequestFailed, Room, TokenOutput
from pdserve.sampling.params import SampledToken, has_nan
from pdserve.scheduler import ScheduledSequence, Scheduler, SchedulerOutput, Sequence
from pdserve.scheduler.scheduler import DEFAULT_HEADROOM_TOKENS
from pdserve.scheduler.speculation.grammar_drafts import GrammarMasks, MaskRequest, set_masks
from pdserve.scheduler.speculation.settings import SpeculationSettings
from pdserve.scheduler.verification import accepted_samples
from pdserve.state.layout import CacheGroup, StateLayout
from pdserve.state.ledger import PageAllocator

CANCELLED = Failure(503, "the request was cancelled on the other worker")
RESTARTING = Failure(503, "the worker is restarting, to get back memory that a frozen peer may still write to")
DOES_NOT_FIT = Failure(503, "the request does not fit beside the pages that a frozen prefill worker may still write to")
ROLE_SWAP_DEADLOCK = Failure(503, "the worker has changed its role, and has granted the pages that this prompt needs")
LOGITS_NOT_FINITE = Failure(
    500,
    "no token can be drawn: the logits are not finite. A number may be too large for float16 or FP8. "
    "Start the workers with --kv-cache-dtype bfloat16, and if that is not enough with --dtype bfloat16 or float32",
)
DEADLOCK_SECONDS = 2.0


@dataclass(slots=True)
class OpenRequest:
    """A request that has not ended yet, wherever it is: in a queue, in a hand-over or running."""

    request: EngineRequest
    arrival_time: float
    unfinished_choices: set[int]


class EngineCore:
    """One replica's scheduler, ledger and hand-overs. Call `take_actions` after each event.

    Unless pages are overdue, no event walks the queue, so a long one costs memory and nothing else.
    """

    def __init__(
        self,
        layout: StateLayout,
        *,
        vocab_size: int,
        chunk_size: int,
        max_running: int,
        timeout: float,
        overlap: bool = False,
        headroom: int = DEFAULT_HEADROOM_TOKENS,
        speculation: SpeculationSettings | None = None,
    ) -> None:
        """`chunk_size` is the most prompt tokens in a step. `timeout` is a request's deadline in seconds, and
        `headroom` the tokens that admission leaves each sequence to grow by.
        """
        self.scheduler = Scheduler(
            layout, chunk_size, max_running, overlap=overlap, headroom=headroom, speculation=speculation
        )
        self.ledger = self.scheduler.ledger
        self.sender = Sender(self.scheduler, layout, timeout, self._emit)
        self.receiver = Receiver(self.scheduler, layout, vocab_size, self._emit)
        self.restart_pending = False  # it takes no new work, so that the engine can restart with a new pool
        self._layout = layout
        self._timeout = timeout
        self._actions: list[Action] = []
        self._requests: dict[int, OpenRequest] = {}  # oldest first
        self._num_prefill_tokens = 0  # of all those
        self._pauses: dict[int, list[Sequence]] = {}  # by the id of their `Pause`
        self._unconfirmed_pauses: list[int] = []  # whose sequences may still be in a step
        self._last_not_deadlocked = 0.0
        self._inter_token_counts = [0] * (len(INTER_TOKEN_BUCKETS) + 1)
        self._inter_token_seconds = 0.0

    # A step.

    def schedule(self, now: float) -> SchedulerOutput | None:
        """Chooses the next step's tokens, and has the sender plan its writes. None if there is nothing to compute."""
        scheduler_output = self.scheduler.schedule(now)
        if scheduler_output is not None:
            self.sender.on_step_scheduled(scheduler_output)
        return scheduler_output

    def update_from_output(
        self,
        scheduler_output: SchedulerOutput,
        tokens: list[SampledToken],
        now: float,
        prompt_logprobs: Iterable[bytes] = (),
        drafts: Iterable[list[int]] = (),
    ) -> None:
        """Ends the oldest step in flight. `tokens` has the samples of each of its sequences, in their order.

        A step in which only the drafter has run has `drafts` for each of its sequences instead.
        """
        scheduler = self.scheduler
        num_tokens_before = scheduler.counts["generated_tokens"]
        drafts = list(drafts)
        if scheduler_output.drafting and not scheduler_output.scheduled:
            scheduler.complete_drafting(scheduler_output, drafts)
        else:
            self._complete_forward_pass(scheduler_output, tokens, now, prompt_logprobs)
        if scheduler.proposer is not None:
            num_new_tokens = scheduler.counts["generated_tokens"] - num_tokens_before
            num_passes = max(map(len, drafts), default=0)
            scheduler.proposer.costs.record_step(scheduler_output, num_new_tokens, num_passes, now)
            if num_passes:
                scheduler.counts["drafter_passes"] += num_passes
                scheduler.counts["drafter_microseconds"] += round((now - scheduler_output.scheduled_at) * 1e6)

    def _complete_forward_pass(
        self,
        scheduler_output: SchedulerOutput,
        tokens: list[SampledToken],
        now: float,
        prompt_logprobs: Iterable[bytes],
    ) -> None:
        self.scheduler.complete_step(scheduler_output)
        for sequence, packed in zip(scheduler_output.prompt_logprob_rows, prompt_logprobs, strict=True):
            sequence.prompt_logprobs += packed
            # A sliding window may leave a NaN behind before a token is sampled, so that would not show it.
            if has_nan(packed) and not sequence.finished:
                self._fail_on_nan(sequence, now)
        remaining = iter(tokens)
        for scheduled in scheduler_output.scheduled:
            sampled = list(islice(remaining, scheduled.num_samples))
            if scheduled.draft_token_ids:
                self._on_verified(scheduled, accepted_samples(scheduled, sampled), now)
            elif sampled and not scheduled.sequence.finished:
                self._on_sampled(scheduled.sequence, sampled, now)

    def _on_sampled(self, sequence: Sequence, tokens: list[SampledToken], now: float) -> None:
        """Appends a sequence's new tokens and outputs them, or on a prefill worker hands them over with its state."""
        self._record_latency(sequence, 1, now)
        prefill_stats = None
        if sequence.awaits_first_token and sequence.admitted_at is not None:
            prefill_stats = PrefillStats(
                cached_tokens=sequence.num_cached_tokens,
                queue=sequence.admitted_at - sequence.arrived_at,
                prefill=now - sequence.admitted_at,
                prompt_logprobs=bytes(sequence.prompt_logprobs),
            )
            sequence.prompt_logprobs.clear()

        if any(token.id < 0 for token in tokens):
            self._fail_on_nan(sequence, now)
        elif sequence.hands_over and prefill_stats is not None:
            self.sender.on_first_tokens(sequence, tokens, prefill_stats, now)
        else:
            for output in self.scheduler.append_tokens(sequence, tokens, prefill_stats):
                self._emit(output)

    def _on_verified(self, scheduled: ScheduledSequence, tokens: list[SampledToken], now: float) -> None:
        """Appends and outputs the tokens that a step with drafts has given a sequence."""
        sequence = scheduled.sequence
        outputs = self.scheduler.append_verified(scheduled, [token for token in tokens if token.id >= 0])
        for output in outputs:
            self._emit(output)
        if outputs:
            self._record_latency(sequence, len(outputs), now)
        if tokens[-1].id < 0 and not sequence.finished:  # no draft equals it, so it can only be the last
            self._fail_on_nan(sequence, now)

    def _record_latency(self, sequence: Sequence, num_tokens: int, now: float) -> None:
        """Tokens that come together share the time since the last."""
        if sequence.last_token_at is not None:
            seconds = now - sequence.last_token_at
            self._inter_token_counts[bisect_left(INTER_TOKEN_BUCKETS, seconds / num_tokens)] += num_tokens
            self._inter_token_seconds += seconds
        sequence.last_token_at = now

    def take_actions(self, now: float) -> list[Action]:
        """Makes the offers and grants that the last events allow, and hands out everything that is to be done."""
        self.sender.make_offers()
        self.receiver.make_grants(now)
        for pause_id in list(self._unconfirmed_pauses):
            if not any(sequence.num_steps_in_flight for sequence in self._pauses.get(pause_id, ())):
                self._unconfirmed_pauses.remove(pause_id)
                self._emit(MigrationEvent(pause_id, "paused"))
        actions = self._actions
        self._actions = []
        return actions

    # Grammar masks.

    def take_mask_requests(self) -> list[MaskRequest]:
        """One for each sequence that has come to need a grammar mask. Answer each once, with `set_grammar_masks`."""
        return self.scheduler.take_mask_requests()

    def set_grammar_masks(self, sequence: Sequence, masks: GrammarMasks | Failure, now: float) -> None:
        """Lets a sequence be scheduled again with the masks for its next token and its drafts, or fails its request."""
        if isinstance(masks, GrammarMasks):
            set_masks(sequence, masks, self.scheduler.proposer)
        elif not sequence.finished:
            self._fail(sequence.request.id, masks, now)

    # Commands from the HTTP process.

    def handle_command(self, command: CoreCommand, now: float) -> None:
        match command:
            case EngineRequest():
                self._add_request(command, now)
            case Reject(is_sender=True):
                self.sender.reject(command.room.number, command.failure, now)
            case Reject():
                self.receiver.reject(command.room, command.failure)
            case Cancel(choice=int(choice)):
                self._cancel_choice(command.request_id, choice)
            case Cancel() if command.request_id in self._pauses:
                for sequence in self._pauses.pop(command.request_id):
                    sequence.paused = False
            case Cancel():
                self._fail(command.request_id, ABORTED if command.aborted else CANCELLED, now)
            case FlushCache():
                for allocator in self.ledger.all_allocators.values():
                    allocator.flush()
                if self.scheduler.proposer is not None:
                    self.scheduler.proposer.flush_cache()
                self.scheduler.counts["flushes"] += 1
            case Pause():
                self._pause(command)
            case Drain() | SwitchRole():
                for entry in self._requests.values():
                    has_begun = self._has_begun(entry.request)
                    self._emit(MigrationEvent(entry.request.id, "running" if has_begun else "queued"))

    def _add_request(self, request: EngineRequest, now: float) -> None:
        """Gives a new request to the scheduler, or if it has a room to this worker's side of the hand-over."""
        choices = range(request.first_choice, request.first_choice + request.params.num_choices)
        self._requests[request.id] = OpenRequest(request, now, set(choices))
        self._num_prefill_tokens += request.num_prefill_tokens
        if self.restart_pending and not request.is_sender:
            self._emit(RequestFailed(request.id, RESTARTING))
            if request.room is not None:
                self.receiver.reject(request.room, RESTARTING)
        elif request.room is None:
            self.scheduler.add(Sequence.from_request(request, now))
        elif request.is_sender:
            self.sender.submit(request, request.room.number, now)
        else:
            self._receive_or_prefill_locally(request, request.room, now)

    def _receive_or_prefill_locally(self, request: EngineRequest, room: Room, now: float) -> None:
        """A decode worker computes a prompt itself if few enough of its tokens are missing from the prefix cache."""
        if request.local_prefill_threshold:
            sequence = Sequence.from_request(request, now)
            if self.scheduler.num_uncached_tokens(sequence) < request.local_prefill_threshold:
                self.receiver.reject(room, PREFILLED_LOCALLY)
                self.scheduler.add(sequence)
                self.scheduler.counts["local_prefills"] += 1
                return
        self.receiver.submit(request, room, now)

    def _cancel_choice(self, request_id: int, choice: int) -> None:
        for sequence in self.scheduler.sequences_of(request_id):
            if sequence.choice == choice:
                self.scheduler.finish(sequence)
                self._close_choice(request_id, choice)

    def _pause(self, pause: Pause) -> None:
        """Keeps some requests out of further steps. `take_actions` confirms it once no step in flight has them."""
        sequences = [each for request_id in pause.request_ids for each in self.scheduler.sequences_of(request_id)]
        for sequence in sequences:
            sequence.paused = True
        self._pauses[pause.id] = sequences
        self._unconfirmed_pauses.append(pause.id)

    def _has_begun(self, request: EngineRequest) -> bool:
        """Whether this worker has spent memory or a step on the request. If not, another can take it at no loss."""
        if request.room is not None and request.is_sender:
            return self.sender.has_begun(request.room.number)
        sequences = self.scheduler.sequences_of(request.id)
        return any(sequence.page_tables or not sequence.awaits_first_token for sequence in sequences)

    # Timers.

    def tick(self, now: float) -> None:
        """Enforces deadlines and the limit on quarantined memory. Call it a few times a second."""
        self.sender.expire(now)
        self.receiver.expire(now)
        self._expire_requests(now)
        self._limit_quarantine(now)
        self._break_role_swap_deadlock(now)

    def _expire_requests(self, now: float) -> None:
        expired = list(takewhile(lambda entry: now >= entry.arrival_time + self._timeout, self._requests.values()))
        for entry in expired:
            message = f"the request did not finish within its deadline of {self._timeout:g} s"
            if not self.scheduler.sequences_of(entry.request.id) and entry.request.room is not None:
                message += ". Its hand-over never began: did both workers get the request?"
            self._fail(entry.request.id, Failure(504, message), now)

    def _limit_quarantine(self, now: float) -> None:
        """Pages that a frozen sender may still write to cannot be reused. Fails requests that would wait for them."""
        cache_manager = self.scheduler.cache_manager
        overdue = count_pages(extent for attempt in self.receiver.overdue_attempts(now) for extent in attempt.granted)
        if overdue:
            for sequence in [*self.receiver.offered_sequences(), *self.scheduler.waiting]:
                if not cache_manager.fits(len(sequence.token_ids), overdue):
                    self._fail(sequence.request.id, DOES_NOT_FIT, now)
        if cache_manager.exceeds_half_of_pool(overdue):
            self.restart_pending = True
            for attempt in list(self.receiver.rooms.values()):
                self._fail(attempt.sequence.request.id, RESTARTING, now)

    def _break_role_swap_deadlock(self, now: float) -> None:
        """Two workers that have swapped roles may each have granted the other the pages that its own prompts need.

        That shows as prompts to be sent that wait while only granted sequences hold pages. After a while they fail.
        """
        scheduler = self.scheduler
        stuck = []
        if scheduler.reserved and not scheduler.running:
            stuck = [each for each in scheduler.waiting if each.hands_over and not each.awaits_grammar_mask]
        if not stuck:
            self._last_not_deadlocked = now
        elif now - self._last_not_deadlocked >= DEADLOCK_SECONDS:
            for sequence in stuck:
                self._fail(sequence.request.id, ROLE_SWAP_DEADLOCK, now)

    # Load.

    def queue_depth(self) -> tuple[int, int]:
        """The open requests and their prompt tokens. A new request goes to the replica where this is least."""
        return len(self._requests), self._num_prefill_tokens

    @property
    def has_pauses(self) -> bool:
        """Whether any `Pause` is in force, or has yet to be confirmed."""
        return bool(self._pauses or self._unconfirmed_pauses)

    def load(self) -> ReplicaLoad:
        """The replica's queue, pool usage and counters, for metrics and for the balancer."""
        scheduler = self.scheduler
        running_ids = {sequence.request.id for sequence in scheduler.running if not sequence.finished}
        ids_with_pages = running_ids | {sequence.request.id for sequence in scheduler.reserved}
        tokens_with_pages = sum(self._requests[each].request.num_prefill_tokens for each in ids_with_pages)
        return ReplicaLoad(
            num_requests=len(self._requests),
            num_waiting=len(self._requests) - len(running_ids),
            num_waiting_tokens=self._num_prefill_tokens - tokens_with_pages,
            cache_groups=self._usage_of(self.ledger),
            draft_cache_groups=self._usage_of(self.ledger.draft),
            restart_pending=self.restart_pending,
            counts=dict(scheduler.counts),
            num_blocked_tokens=self.sender.num_blocked_tokens(),
            inter_token_counts=tuple(self._inter_token_counts),
            inter_token_seconds=self._inter_token_seconds,
        )

    def _usage_of(self, allocators: dict[CacheGroup, PageAllocator]) -> dict[str, CacheGroupUsage]:
        return {
            cache_group.label: CacheGroupUsage(
                page_tokens=self._layout.tokens_per_page(cache_group),
                pages=allocator.capacity,
                held=allocator.num_held,
                cached=allocator.num_cached,
                quarantined=allocator.num_quarantined,
            )
            for cache_group, allocator in allocators.items()
        }

    # How requests end.

    def _fail_on_nan(self, sequence: Sequence, now: float) -> None:
        self.scheduler.cache_manager.uncache_suspect_state(sequence)
        self._fail(sequence.request.id, LOGITS_NOT_FINITE, now)

    def _fail(self, request_id: int, failure: Failure, now: float) -> None:
        """Ends a request with an error, unless it has ended already."""
        if request_id not in self._requests:
            return
        request = self._requests[request_id].request
        if request.room is not None and request.is_sender:
            self.sender.cancel(request.room.number, failure, now)
        elif request.room is not None:
            self.receiver.cancel(request.room, request_id, failure, now)
        if request_id in self._requests:  # it is not in a hand-over, which would have ended it
            for sequence in self.scheduler.sequences_of(request_id):
                self.scheduler.finish(sequence)
            self._emit(RequestFailed(request_id, failure))

    def _emit(self, action: Action) -> None:
        """Queues an action. All of them pass here, so this is where the core learns that a request has ended."""
        self._actions.append(action)
        if isinstance(action, TokenOutput):
            if action.finish_reason:
                self._close_choice(action.request_id, action.choice)
        elif isinstance(action, RequestFailed):
            self._close_request(action.request_id)
        elif isinstance(action, MigrationEvent) and action.kind == "moved":
            goes_on_here = self.scheduler.sequences_of(action.request_id)
            if not goes_on_here:
                self._close_request(action.request_id)

    def _close_choice(self, request_id: int, choice: int) -> None:
        unfinished = self._requests[request_id].unfinished_choices
        unfinished.discard(choice)
        if not unfinished:
            self._close_request(request_id)

    def _close_request(self, request_id: int) -> None:
        self._num_prefill_tokens -= self._requests.pop(request_id).request.num_prefill_tokens


def select_cores(command: CoreCommand, cores: list[EngineCore]) -> list[EngineCore]:
    """The replicas that a command is for: one for a request or its rejection, and all of them for anything else."""
    if not isinstance(command, EngineRequest | Reject):
        return cores
    # For a sender the room decides, so that a receiver knows whom to ask.
    if command.room is not None and command.is_sender:
        return [cores[command.room.number % len(cores)]]
    room_owners = [core for core in cores if command.room in core.receiver.rooms]
    if room_owners:
        return room_owners
    if isinstance(command, EngineRequest) and command.replica is not None:
        return [cores[command.replica]]
    return [min(cores, key=EngineCore.queue_depth)]
