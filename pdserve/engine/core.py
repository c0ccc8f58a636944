"""Every decision that a replica takes, behind one pure object. Callers `settle` it after each event."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile

from pdserve.errors import ABORTED, PREFILLED_LOCALLY, Failure
from pdserve.handover.protocol.actions import Action
from pdserve.handover.protocol.receiver import Receiver, count_pages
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
from pdserve.ipc.request import EngineRequest, MigrationEvent, PrefillStats, RequestFailed, TokenOutput
from pdserve.sampling.params import SampledToken, has_nan
from pdserve.scheduler import Scheduler, SchedulerOutput, Sequence
from pdserve.scheduler.scheduler import DEFAULT_HEADROOM_TOKENS
from pdserve.state.layout import StateLayout

CANCELLED = Failure(503, "the request was cancelled on the other worker")
DRAINING = Failure(503, "the worker is restarting, to get back memory that a frozen peer may still write to")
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
    request: EngineRequest
    arrival_time: float
    unfinished_choices: set[int]  # that have not ended


class EngineCore:
    """Unless pages are overdue, no event walks the queue, so a long one costs memory and nothing else."""

    def __init__(
        self,
        layout: StateLayout,
        *,
        vocab: int,
        chunk: int,
        max_running: int,
        timeout: float,
        overlap: bool = False,
        headroom: int = DEFAULT_HEADROOM_TOKENS,
    ) -> None:
        self._layout, self._timeout = layout, timeout
        self._actions: list[Action] = []
        self._open: dict[int, OpenRequest] = {}  # oldest first
        self._prompt_tokens = 0
        self._gaps, self._gap_seconds = [0] * (len(INTER_TOKEN_BUCKETS) + 1), 0.0
        self.scheduler = Scheduler(layout, chunk, max_running, overlap=overlap, headroom=headroom)
        self.ledger = self.scheduler.ledger
        self.sender = Sender(self.scheduler, timeout, self._emit)
        self.receiver = Receiver(self.scheduler, layout, vocab, self._emit)
        self.draining = False  # to restart
        self._holds: dict[int, list[Sequence]] = {}
        self._unanswered: list[int] = []  # holds whose sequences may be in a step
        self._unstuck = 0.0  # when it last had no prompt to send that waited for granted pages

    def handle_command(self, command: CoreCommand, now: float) -> None:
        match command:
            case EngineRequest():
                self._submit(command, now)
            case Reject(is_sender=True):
                self.sender.reject(command.room.number, command.failure, now)
            case Reject():
                self.receiver.reject(command.room, command.failure)
            case Cancel(choice=int(choice)):
                for sequence in self.scheduler.sequences_of(command.request_id):
                    if sequence.choice == choice:
                        self.scheduler.finish(sequence)
                        self._close(command.request_id, choice)
            case Cancel() if command.request_id in self._holds:
                for sequence in self._holds.pop(command.request_id):
                    sequence.paused = False
            case Cancel():
                self._fail(command.request_id, ABORTED if command.aborted else CANCELLED, now)
            case FlushCache():
                for stock in self.ledger.values():
                    stock.flush()
                self.scheduler.counts["flushes"] += 1
            case Pause():
                self._holds[command.id] = [
                    s for request in command.request_ids for s in self.scheduler.sequences_of(request)
                ]
                for sequence in self._holds[command.id]:
                    sequence.paused = True
                self._unanswered.append(command.id)
            case Drain() | SwitchRole():
                for entry in self._open.values():
                    self._emit(
                        MigrationEvent(entry.request.id, "running" if self._has_begun(entry.request) else "queued")
                    )

    def drain_actions(self, now: float) -> list[Action]:
        """Make the offers and grants that the last events allow, and hand out everything that is to be done."""
        self.sender.make_offers()
        self.receiver.make_grants(now)
        for hold in [
            hold for hold in self._unanswered if not any(s.num_steps_in_flight for s in self._holds.get(hold, ()))
        ]:
            self._unanswered.remove(hold)
            self._emit(MigrationEvent(hold, "held"))
        actions, self._actions = self._actions, []
        return actions

    def schedule(self, now: float) -> SchedulerOutput | None:
        step = self.scheduler.schedule(now)
        if step is not None:
            self.sender.on_step_scheduled(step)
        return step

    def update_from_output(
        self, step: SchedulerOutput, tokens: list[SampledToken], now: float, scores: Iterable[bytes] = ()
    ) -> None:
        self.scheduler.complete_step(step)
        for sequence, packed in zip(step.prompt_logprob_rows, scores, strict=True):
            sequence.prompt_logprobs += packed
            if has_nan(packed) and not sequence.finished:  # a window may leave it behind before a token is drawn
                self._fail_on_nan(sequence, now)
        remaining = iter(tokens)
        for sequence, _, _, choices, _ in step.scheduled:
            drawn = list(islice(remaining, len(choices)))
            if not drawn or sequence.finished:
                continue
            if sequence.last_token_at is not None:
                self._gaps[bisect_left(INTER_TOKEN_BUCKETS, now - sequence.last_token_at)] += 1
                self._gap_seconds += now - sequence.last_token_at
            sequence.last_token_at, receipt = now, None
            if sequence.awaits_first_token and (admitted := sequence.admitted_at) is not None:
                receipt = PrefillStats(
                    sequence.num_cached_tokens,
                    admitted - sequence.arrived_at,
                    now - admitted,
                    scores=bytes(sequence.prompt_logprobs),
                )
                sequence.prompt_logprobs.clear()
            if any(token.id < 0 for token in drawn):
                self._fail_on_nan(sequence, now)
            elif sequence.hands_over and receipt is not None:
                self.sender.on_first_tokens(sequence, drawn, receipt, now)
            else:
                for output in self.scheduler.append_tokens(sequence, drawn, receipt):
                    self._emit(output)

    def set_grammar_mask(self, sequence: Sequence, mask: bytes | Failure, now: float) -> None:
        """Answers each of the scheduler's `unmasked` once."""
        if isinstance(mask, bytes):
            sequence.grammar_mask = mask
        elif not sequence.finished:
            self._fail(sequence.request.id, mask, now)

    def tick(self, now: float) -> None:
        """Deadlines, and the limit on quarantined memory."""
        self.sender.expire(now)
        self.receiver.expire(now)
        for entry in list(takewhile(lambda entry: now >= entry.arrival_time + self._timeout, self._open.values())):
            message = f"the request did not finish within its deadline of {self._timeout:g} s"
            if not self.scheduler.sequences_of(entry.request.id) and entry.request.room is not None:
                message += ". Its hand-over never began: did both workers get the request?"
            self._fail(entry.request.id, Failure(504, message), now)
        overdue = count_pages(extent for attempt in self.receiver.overdue_attempts(now) for extent in attempt.granted)
        for sequence in [*self.receiver.offered_sequences(), *self.scheduler.waiting] if overdue else ():
            if not self.scheduler.cache_manager.fits(len(sequence.token_ids), overdue):
                self._fail(sequence.request.id, DOES_NOT_FIT, now)
        if self.scheduler.cache_manager.exceeds_half_of_pool(overdue):
            self.draining = True
            for attempt in list(self.receiver.rooms.values()):
                self._fail(attempt.sequence.request.id, DRAINING, now)
        self._break_standoff(now)

    def queue_depth(self) -> tuple[int, int]:
        return len(self._open), self._prompt_tokens

    def load(self) -> ReplicaLoad:
        scheduler = self.scheduler
        running = {sequence.request.id for sequence in scheduler.running if not sequence.finished}
        placed = running | {sequence.request.id for sequence in scheduler.reserved}
        return ReplicaLoad(
            num_requests=len(self._open),
            num_waiting=len(self._open) - len(running),
            num_waiting_tokens=self._prompt_tokens
            - sum(self._open[request].request.num_prefill_tokens for request in placed),
            cache_groups={
                arena.name.lower(): CacheGroupUsage(
                    self._layout.tokens_per_page(arena), s.capacity, s.num_held, s.num_cached, s.num_quarantined
                )
                for arena, s in self.ledger.items()
            },
            draining=self.draining,
            counts=dict(scheduler.counts),
            num_blocked_tokens=self.sender.num_blocked_tokens(),
            inter_token_counts=tuple(self._gaps),
            inter_token_seconds=self._gap_seconds,
        )

    def _submit(self, request: EngineRequest, now: float) -> None:
        self._open[request.id] = OpenRequest(
            request, now, set(range(request.first_choice, request.first_choice + request.params.num_choices))
        )
        self._prompt_tokens += request.num_prefill_tokens
        if self.draining and not request.is_sender:
            self._emit(RequestFailed(request.id, DRAINING))
            if request.room is not None:
                self.handle_command(Reject(request.room, DRAINING), now)
        elif request.room is None:
            self.scheduler.add(Sequence.from_request(request, now))
        elif request.is_sender:
            self.sender.submit(request, request.room.number, now)
        elif (
            request.local_prefill_threshold
            and self.scheduler.num_uncached_tokens(sequence := Sequence.from_request(request, now))
            < request.local_prefill_threshold
        ):
            self.receiver.reject(request.room, PREFILLED_LOCALLY)
            self.scheduler.add(sequence)
            self.scheduler.counts["local_prefills"] += 1
        else:
            self.receiver.submit(request, request.room, now)

    def _break_standoff(self, now: float) -> None:
        """Two workers that have swapped roles may each have granted the other what its own prompts need."""
        scheduler = self.scheduler
        idle = scheduler.reserved and not scheduler.running
        stuck = [s for s in scheduler.waiting if s.hands_over and s.grammar_mask is not None] if idle else []
        if not stuck:
            self._unstuck = now
        for sequence in stuck if now - self._unstuck >= DEADLOCK_SECONDS else ():
            self._fail(sequence.request.id, ROLE_SWAP_DEADLOCK, now)

    def _has_begun(self, request: EngineRequest) -> bool:
        if request.room is not None and request.is_sender:
            return self.sender.has_begun(request.room.number)
        return any(
            sequence.page_tables or not sequence.awaits_first_token
            for sequence in self.scheduler.sequences_of(request.id)
        )

    def _fail_on_nan(self, sequence: Sequence, now: float) -> None:
        self.scheduler.cache_manager.uncache_suspect_state(sequence)
        self._fail(sequence.request.id, LOGITS_NOT_FINITE, now)

    def _fail(self, request: int, failure: Failure, now: float) -> None:
        room = self._open[request].request.room if request in self._open else None
        if room is not None and self._open[request].request.is_sender:
            self.sender.cancel(room.number, failure, now)
        elif room is not None:
            self.receiver.cancel(room, request, failure, now)
        if request in self._open:  # it is not in a hand-over, which would have ended it
            for sequence in self.scheduler.sequences_of(request):
                self.scheduler.finish(sequence)
            self._emit(RequestFailed(request, failure))

    def _emit(self, action: Action) -> None:
        self._actions.append(action)
        if isinstance(action, RequestFailed):
            self._close(action.request_id, *self._open[action.request_id].unfinished_choices)
        elif isinstance(action, TokenOutput) and action.finish_reason:
            self._close(action.request_id, action.choice)
        elif (
            isinstance(action, MigrationEvent)
            and action.kind == "moved"
            and not self.scheduler.sequences_of(action.request_id)
        ):
            self._close(action.request_id, *self._open[action.request_id].unfinished_choices)

    def _close(self, request: int, *choices: int) -> None:
        self._open[request].unfinished_choices.difference_update(choices)
        if not self._open[request].unfinished_choices:
            self._prompt_tokens -= self._open.pop(request).request.num_prefill_tokens
