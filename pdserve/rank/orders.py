"""What a leader tells its ranks, and what they answer. All the ranks of a replica get the same orders, in order."""

from collections.abc import Callable
from typing import Any

import msgspec

from pdserve.errors import Failure
from pdserve.handover.messages import Part, Terms, Ticket
from pdserve.protocol import Fatal, Leave, Profile, Profiled, Restart
from pdserve.sampling.params import Draw, Scoring, Token
from pdserve.state.layout import Arena, Extent, Layout, State


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Join(Message, frozen=True):
    """A rank's first word."""

    rank: int
    settings: dict[str, str]  # that all nodes must share


class LoadModel(Message, frozen=True):
    host: str  # of node 0, as the others reach it
    store_port: int


class Loaded(Message, frozen=True):
    kept: list[tuple[State, int]]
    first_layer: int
    digests: dict[str, int]
    fingerprint: dict[str, str]
    dtype: str
    pool_dtype: str
    vocab: int
    max_positions: int
    kernels: str
    threads: int
    pads: bool  # see `Kernels`
    free_bytes: int  # its share of its node's once every rank has loaded, or what a GPU has for the pool
    weight_bytes: int = 0
    hardware: str = ""


class Prepare(Message, frozen=True):
    """Make the pool, and start the backends on it."""

    layout: Layout
    limits: tuple[int, int, int, int, int]
    graphs: bool


class Work(Message, frozen=True):
    """One step. The first rank of the last stage answers it."""

    batch: list[list[int]]
    zeros: list[tuple[Arena, int]]
    copies: list[tuple[Arena, int, int]]
    draws: list[tuple[Draw, int]]  # and for how many choices, counting from its own
    carried: list[tuple[int, int]] = []  # rows whose token is one that the last step draws, and which of them
    scorings: list[Scoring] = []
    biases: list[tuple[bytes, list[int]]] = []  # between processes: each logit bias, and the draws that have it


class Drawn(Message, frozen=True):
    tokens: list[Token]
    scores: list[bytes] = []


class Open(Message, frozen=True):
    """Open inlets for a sender's ranks. On node 0, `host` is where the sender reaches them."""

    session: int
    peer: Layout
    terms: Terms
    host: str


class Connect(Message, frozen=True):
    session: int
    peer: Layout
    terms: Terms
    tickets: list[Ticket]


class Linked(Message, frozen=True):
    """The tickets that it has issued, or used."""

    tickets: list[Ticket]
    failure: Failure | None = None


class Keep(Message, frozen=True):
    """Close the inlets of all other tickets."""

    session: int
    tickets: list[Ticket]


class Fence(Message, frozen=True):
    session: int


class Drop(Message, frozen=True):
    """Close a session's links."""

    session: int


class Send(Message, frozen=True):
    write: int
    session: int
    source: Extent
    destination: Extent
    ready: bool  # otherwise the next Work computes it


class Abandon(Message, frozen=True):
    write: int


class Check(Message, frozen=True):
    session: int
    granted: list[Extent]
    parts: list[Part]
    last: bool = True  # packed state is then widened


class Done(Message, frozen=True):
    intact: bool = True  # all of a Send landed, a Check found no damage, nothing damaged came before a Fence
    nbytes: int = 0
    parts: list[Part] = []
    seconds: float = 0.0  # for which some batch of a Send was in flight


class Broken(Message, frozen=True):
    """A link has failed. It is reported before any write that failed with it."""

    session: int
    reason: str


class Beat(Message, frozen=True):
    staging_bytes: int


Order = LoadModel | Prepare | Work | Open | Connect | Keep | Fence | Drop | Send | Abandon | Check | Profile
Notice = Broken | Beat | Fatal | Leave
Answered = Callable[[Any], None]


class Question(Message, frozen=True):
    number: int
    order: Order


Reply = Loaded | Drawn | Linked | Done | Profiled


class Answer(Message, frozen=True):
    number: int
    body: Reply


ToRank = Order | Question | Fatal | Restart | Leave
ToLeader = Answer | Notice
