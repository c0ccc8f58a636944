"""What a leader tells its ranks, and what they answer. All the ranks of a replica get the same orders, in order."""

from collections.abc import Callable
from typing import Any

import msgspec

from pdserve.errors import Failure
from pdserve.handover.protocol.messages import LandedRange, LinkTicket, TransferTerms
from pdserve.ipc.messages import Drain, Fatal, ProfilerResult, Restart, SetProfiler
from pdserve.sampling.params import PromptLogprobRequest, SampledToken, SampleRequest
from pdserve.state.layout import CacheGroup, Extent, StateLayout, StateSpec


class RankMessage(msgspec.Struct, frozen=True, tag=True):
    pass


class Join(RankMessage, frozen=True):
    """A rank's first word."""

    rank: int
    settings: dict[str, str]  # that all nodes must share


class LoadModel(RankMessage, frozen=True):
    host: str  # of node 0, as the others reach it
    store_port: int


class ShardInfo(RankMessage, frozen=True):
    state_specs: list[tuple[StateSpec, int]]
    first_layer: int
    digests: dict[str, int]
    fingerprint: dict[str, str]
    dtype: str
    pool_dtype: str
    vocab_size: int
    max_positions: int
    kernels: str
    threads: int
    supports_cuda_graphs: bool  # see `Kernels`
    free_bytes: int  # its share of its node's once every rank has loaded, or what a GPU has for the pool
    weight_bytes: int = 0
    hardware: str = ""


class InitCache(RankMessage, frozen=True):
    """Make the pool, and start the backends on it."""

    layout: StateLayout
    limits: tuple[int, int, int, int, int]
    use_cuda_graphs: bool


class StepInput(RankMessage, frozen=True):
    """One step. The first rank of the last stage answers it."""

    batch: list[list[int]]
    zeros: list[tuple[CacheGroup, int]]
    copies: list[tuple[CacheGroup, int, int]]
    draws: list[tuple[SampleRequest, int]]  # and for how many choices, counting from its own
    carried: list[tuple[int, int]] = []  # rows whose token is one that the last step draws, and which of them
    scorings: list[PromptLogprobRequest] = []
    biases: list[tuple[bytes, list[int]]] = []  # between processes: each logit bias, and the draws that have it


class StepOutput(RankMessage, frozen=True):
    tokens: list[SampledToken]
    prompt_logprobs: list[bytes] = []


class OpenInlets(RankMessage, frozen=True):
    """Open inlets for a sender's ranks. On node 0, `host` is where the sender reaches them."""

    session: int
    peer: StateLayout
    terms: TransferTerms
    host: str


class ConnectLinks(RankMessage, frozen=True):
    session: int
    peer: StateLayout
    terms: TransferTerms
    tickets: list[LinkTicket]


class LinkResult(RankMessage, frozen=True):
    """The tickets that it has issued, or used."""

    tickets: list[LinkTicket]
    failure: Failure | None = None


class KeepInlets(RankMessage, frozen=True):
    """Close the inlets of all other tickets."""

    session: int
    tickets: list[LinkTicket]


class FenceSession(RankMessage, frozen=True):
    session: int


class DropLinks(RankMessage, frozen=True):
    """Close a session's links."""

    session: int


class StartWrite(RankMessage, frozen=True):
    write_id: int
    session: int
    source: Extent
    destination: Extent
    ready: bool  # otherwise the next Work computes it


class AbandonWrite(RankMessage, frozen=True):
    write_id: int


class VerifyChecksums(RankMessage, frozen=True):
    session: int
    granted: list[Extent]
    parts: list[LandedRange]
    last: bool = True  # packed state is then widened


class TransferResult(RankMessage, frozen=True):
    intact: bool = True  # all of a Send landed, a Check found no damage, nothing damaged came before a Fence
    nbytes: int = 0
    parts: list[LandedRange] = []
    seconds: float = 0.0  # for which some batch of a Send was in flight


class LinkBroken(RankMessage, frozen=True):
    """A link has failed. It is reported before any write that failed with it."""

    session: int
    reason: str


class RankHeartbeat(RankMessage, frozen=True):
    staging_bytes: int


RankCommand = (
    LoadModel
    | InitCache
    | StepInput
    | OpenInlets
    | ConnectLinks
    | KeepInlets
    | FenceSession
    | DropLinks
    | StartWrite
    | AbandonWrite
    | VerifyChecksums
    | SetProfiler
)
RankNotice = LinkBroken | RankHeartbeat | Fatal | Drain
ReplyCallback = Callable[[Any], None]


class RpcRequest(RankMessage, frozen=True):
    number: int
    command: RankCommand


RankReply = ShardInfo | StepOutput | LinkResult | TransferResult | ProfilerResult


class RpcReply(RankMessage, frozen=True):
    number: int
    body: RankReply


ToRank = RankCommand | RpcRequest | Fatal | Restart | Drain
ToLeader = RpcReply | RankNotice
