"""What a worker's HTTP process and its engine process say to each other, over a socket pair."""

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


class StartEngine(msgspec.Struct, frozen=True, tag=True):
    config: WorkerConfig
    folder: str
    model_config: dict[str, Any]
    keys: tuple[bytes, ...]
    tokenizer_digest: str = "none"


class Cancel(msgspec.Struct, frozen=True, tag=True):
    request_id: int
    choice: int | None = None  # None: all of them
    aborted: bool = False  # its client is still there, and both legs tell it so


class Reject(msgspec.Struct, frozen=True, tag=True):
    """The HTTP process refused a request whose other leg is waiting in this room."""

    room: Room
    failure: Failure
    is_sender: bool = False  # this worker's side of the room


class FlushCache(msgspec.Struct, frozen=True, tag=True):
    """Empty the prefix cache."""


class Drain(msgspec.Struct, frozen=True, tag=True):
    """The worker drains. Each request gets a cue, "queued" or "running". Any of its nodes tells the others."""


class SwitchRole(msgspec.Struct, frozen=True, tag=True):
    """The worker takes this role. Each request gets a cue, as in a drain."""

    role: Role


class Pause(msgspec.Struct, frozen=True, tag=True):
    """Pause these requests, until this id is cancelled. Each replica answers "held" after their last tokens."""

    id: int
    request_ids: list[int]


class SetVocabulary(msgspec.Struct, frozen=True, tag=True):
    """Comes first if grammars may follow, since taking it in would hold up a step."""

    vocabulary: Vocabulary


class SetGrammar(msgspec.Struct, frozen=True, tag=True):
    """The grammar of the next requests, if they have one."""

    grammar: CompiledGrammar


class ProfileSettings(msgspec.Struct, frozen=True):
    folder: str
    skip_steps: int  # steps before the trace begins
    num_steps: int  # after which it ends by itself
    host: bool
    device: bool
    with_stack: bool
    record_shapes: bool


class SetProfiler(msgspec.Struct, frozen=True, tag=True):
    settings: ProfileSettings | None  # None: stop


class ProfilerResult(msgspec.Struct, frozen=True, tag=True):
    failure: Failure | None = None


class HandoverInfo(msgspec.Struct, frozen=True):
    request: int | None  # unless this worker's leg has not come, or has ended
    side: str
    phase: str
    age_seconds: float
    peer: str
    room: int
    attempt: int
    pages: dict[str, int]  # granted, by arena
    replica: int


class ListHandovers(msgspec.Struct, frozen=True, tag=True):
    """List the hand-overs that are alive."""


class HandoverList(msgspec.Struct, frozen=True, tag=True):
    oldest: list[HandoverInfo]
    total: int


class HardwareInfo(msgspec.Struct, frozen=True):
    """What a worker stands on, for /server_info."""

    hardware: str
    threads: int  # of each rank
    weight_bytes: int
    state_layout: StateLayout


class EngineReady(msgspec.Struct, frozen=True, tag=True):
    vocab_size: int
    context_length: int
    max_request_tokens: int  # the longest request that the pool can hold
    moves_bytes: bool
    max_running: int = 0  # sequences in a replica's step
    can_migrate: bool = False  # it can send and receive running requests
    incarnation: str = ""
    fingerprint: dict[str, str] = {}
    hardware_info: HardwareInfo | None = None


class Fatal(msgspec.Struct, frozen=True, tag=True):
    message: str


class Restart(msgspec.Struct, frozen=True, tag=True):
    """The engine has drained, and needs a new pool."""


class CacheGroupUsage(NamedTuple):
    """Of one arena, in pages."""

    page_tokens: int
    pages: int
    held: int
    cached: int
    quarantined: int


class ReplicaLoad(msgspec.Struct, frozen=True):
    """Of one replica."""

    num_requests: int = 0
    num_waiting: int = 0
    num_waiting_tokens: int = 0
    cache_groups: dict[str, CacheGroupUsage] = {}
    draining: bool = False
    counts: dict[str, int] = {}
    num_blocked_tokens: int = 0  # of those that wait: for room on a receiver
    inter_token_counts: tuple[
        int, ...
    ] = ()  # between tokens: how many were within each of GAP_SECONDS, and beyond the last
    inter_token_seconds: float = 0.0  # of all together

    @property
    def pool_usage(self) -> float:
        """The share that is held, of the fullest arena."""
        return max((usage.held / max(1, usage.pages) for usage in self.cache_groups.values()), default=0)

    def count_tokens(self, pages: Callable[[CacheGroupUsage], int]) -> int:
        """In the arena that has most of them. A slot counts as one."""
        return max((pages(usage) * usage.page_tokens for usage in self.cache_groups.values()), default=0)


class EngineUpdate(msgspec.Struct, frozen=True, tag=True):
    """Sent after every step, and a few times a second as a heartbeat."""

    outputs: list[EngineOutput]
    loads: list[ReplicaLoad]
    staging_bytes: int = 0
    rank_silence_seconds: float = 0.0  # seconds since the quietest rank was heard from
    oldest_step_seconds: float = 0.0  # seconds that the oldest step has taken so far
    prefill_rate: float | None = None  # prompt tokens a second, over the last steps that had many
    sent_by_backend: dict[
        str, tuple[int, float]
    ] = {}  # by backend: bytes, and seconds for which their writes were in flight
    kernel_seconds: float | None = None  # of rank 0, if its kernels keep count
    busy_seconds: float = 0.0  # for which the average replica has had a step in flight


CoreCommand = EngineRequest | Cancel | Reject | FlushCache | Drain | SwitchRole | Pause
"""What a core takes."""


class CommandBatch(msgspec.Struct, frozen=True, tag=True):
    """Commands that the engine takes as one event, so that another request does not wait long behind a large batch."""

    commands: list[EngineRequest | Cancel | SetGrammar]


EngineCommand = CoreCommand | CommandBatch | SetVocabulary | SetProfiler | ListHandovers
EngineReport = EngineReady | Fatal | Restart | EngineUpdate | ProfilerResult | HandoverList | Drain
