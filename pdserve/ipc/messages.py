"""The commands that a worker's HTTP process sends its engine process, and the reports that come back.

The command that starts a request, and its outputs, are in `request.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from pdserve.config import Role, WorkerConfig
from pdserve.errors import Failure
from pdserve.grammars.interface import CompiledGrammar
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.ipc.request import EngineOutput, EngineRequest, Room
from pdserve.state.layout import StateLayout

INTER_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 10.0)
"""The upper bounds, in seconds, of the histogram of inter-token latency."""

# Commands.


class DraftFiles(msgspec.Struct, frozen=True):
    """Where speculative decoding's drafter is."""

    folder: str | None  # None if it is among the model's own weights
    model_config: dict[str, Any] = {}  # of a smaller model. A head's config is read with its weights.


class StartEngine(msgspec.Struct, frozen=True, tag=True):
    """The first message to an engine process."""

    config: WorkerConfig
    folder: str  # of the model
    model_config: dict[str, Any]
    keys: tuple[bytes, ...]  # the cluster's
    tokenizer_digest: str = "none"
    draft_files: DraftFiles | None = None


class Cancel(msgspec.Struct, frozen=True, tag=True):
    """Ends a request or one of its choices. With the id of a `Pause`, it lifts that."""

    request_id: int
    choice: int | None = None  # None: all of them
    aborted: bool = False  # its client is still there, and both workers tell it so


class Reject(msgspec.Struct, frozen=True, tag=True):
    """The HTTP process has refused a request. The other worker, which waits in this room, must learn why."""

    room: Room
    failure: Failure
    is_sender: bool = False  # this worker's side of the room


class FlushCache(msgspec.Struct, frozen=True, tag=True):
    """Empties the prefix cache."""


class Drain(msgspec.Struct, frozen=True, tag=True):
    """The worker drains, and each request gets a `MigrationEvent`. Whichever node hears it first tells the others."""


class SwitchRole(msgspec.Struct, frozen=True, tag=True):
    """The worker takes this role. Each request gets a `MigrationEvent`, as in a drain."""

    role: Role


class Pause(msgspec.Struct, frozen=True, tag=True):
    """Pauses these requests until this id is cancelled. Each replica answers "paused" after their last tokens."""

    id: int
    request_ids: list[int]


class SetVocabulary(msgspec.Struct, frozen=True, tag=True):
    """The vocabulary for grammar masks. It is sent at start-up, since taking it in later would hold up a step."""

    vocabulary: Vocabulary


class SetGrammar(msgspec.Struct, frozen=True, tag=True):
    """The grammar of those of the following requests that have one."""

    grammar: CompiledGrammar


class CommandBatch(msgspec.Struct, frozen=True, tag=True):
    """Commands that the engine takes as one event, so that another request does not wait long behind many."""

    commands: list[EngineRequest | Cancel | SetGrammar]


class ProfileSettings(msgspec.Struct, frozen=True):
    """What the torch profiler is to record."""

    folder: str
    skip_steps: int  # before the trace begins
    num_steps: int  # after which it ends by itself
    host: bool  # trace the CPU's activity
    device: bool  # and the GPU's
    with_stack: bool
    record_shapes: bool


class SetProfiler(msgspec.Struct, frozen=True, tag=True):
    """Starts or stops the profiler on every rank. The answer is a `ProfilerResult`."""

    settings: ProfileSettings | None  # None: stop


class ListHandovers(msgspec.Struct, frozen=True, tag=True):
    """Asks for a `HandoverList`."""


CoreCommand = EngineRequest | Cancel | Reject | FlushCache | Drain | SwitchRole | Pause
"""The commands that `EngineCore` takes. The leader handles the others."""

EngineCommand = CoreCommand | CommandBatch | SetVocabulary | SetProfiler | ListHandovers

# Reports.


class HardwareInfo(msgspec.Struct, frozen=True):
    """The device, threads and memory that a worker runs on. /server_info shows these fields."""

    hardware: str
    threads: int  # of each rank
    weight_bytes: int
    state_layout: StateLayout


class EngineInfo(msgspec.Struct, frozen=True, tag=True):
    """The engine's limits and abilities. It reports them when it is ready to take requests."""

    vocab_size: int
    context_length: int
    max_request_tokens: int  # the longest request that the pool can hold
    transfers_kv: bool  # False with a transfer backend that only pretends
    max_running: int = 0  # sequences in a replica's step
    can_migrate: bool = False  # it can send and receive running requests
    incarnation: str = ""
    fingerprint: dict[str, str] = {}
    hardware_info: HardwareInfo | None = None
    max_drafts: int = 0  # of one sequence in one step; 0 without speculative decoding


class Fatal(msgspec.Struct, frozen=True, tag=True):
    """The engine cannot go on, and the worker ends with this message."""

    message: str


class Restart(msgspec.Struct, frozen=True, tag=True):
    """Too much of the pool is in quarantine. The engine has finished its requests, and asks to be replaced."""


class CacheGroupUsage(NamedTuple):
    """How one cache group's pages are used."""

    page_tokens: int  # in each page
    pages: int
    held: int  # by requests, transfers and quarantine
    cached: int  # by the prefix cache alone
    quarantined: int


class ReplicaLoad(msgspec.Struct, frozen=True):
    """One replica's queue, pool usage and counters."""

    num_requests: int = 0
    num_waiting: int = 0
    num_waiting_tokens: int = 0
    cache_groups: dict[str, CacheGroupUsage] = {}  # by label
    restart_pending: bool = False  # it takes no new work, and the engine restarts once it has none
    counts: dict[str, int] = {}  # the scheduler's, since the start
    num_blocked_tokens: int = 0  # of the waiting tokens, those that wait for room on a receiver
    inter_token_counts: tuple[int, ...] = ()  # for each of `INTER_TOKEN_BUCKETS`, and for beyond the last
    inter_token_seconds: float = 0.0  # the sum of all those latencies
    draft_cache_groups: dict[str, CacheGroupUsage] = {}  # no request waits for these, so they are no part of the load

    @property
    def pool_usage(self) -> float:
        """The fraction of its pages that is held, in the fullest cache group."""
        return max((usage.held / max(1, usage.pages) for usage in self.cache_groups.values()), default=0)

    def count_tokens(self, pages: Callable[[CacheGroupUsage], int]) -> int:
        """The tokens in some kind of pages, in the cache group that has most. A recurrent state page counts as one."""
        return max((pages(usage) * usage.page_tokens for usage in self.cache_groups.values()), default=0)


class EngineUpdate(msgspec.Struct, frozen=True, tag=True):
    """New outputs, with the engine's load and health. Sent after each step, and a few times a second in any case."""

    outputs: list[EngineOutput]
    loads: list[ReplicaLoad]
    staging_bytes: int = 0
    rank_silence_seconds: float = 0.0  # since the quietest rank was heard from
    oldest_step_seconds: float = 0.0  # that the oldest step in flight has taken so far
    prefill_rate: float | None = None  # prompt tokens a second, over the last steps that had many
    sent_by_backend: dict[str, tuple[int, float]] = {}  # bytes, and seconds for which their writes were in flight
    kernel_seconds: float | None = None  # of rank 0, if its kernels keep count
    busy_seconds: float = 0.0  # for which the average replica has had a step in flight


class ProfilerResult(msgspec.Struct, frozen=True, tag=True):
    failure: Failure | None = None


class HandoverInfo(msgspec.Struct, frozen=True):
    """One live hand-over attempt. The API shows these fields."""

    request: int | None  # unless this worker's request has not come, or has ended
    side: str
    phase: str
    age_seconds: float
    peer: str
    room: int
    attempt: int
    pages: dict[str, int]  # granted, by cache group
    replica: int


class HandoverList(msgspec.Struct, frozen=True, tag=True):
    oldest: list[HandoverInfo]
    total: int


EngineReport = EngineInfo | Fatal | Restart | EngineUpdate | ProfilerResult | HandoverList | Drain
