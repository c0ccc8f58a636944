"""The commands that a leader sends its ranks, and their replies. All ranks of a replica get the same ones, in order.

A step's command is in `step_input.py`, and those of hand-overs are in `handover/data/commands.py`.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from pdserve.handover.data import commands as transfer
from pdserve.ipc.messages import Drain, Fatal, ProfilerResult, Restart, SetProfiler
from pdserve.runner.step_input import StepInput
from pdserve.sampling.params import SampledToken
from pdserve.state.layout import StateLayout, StateSpec


class RankMessage(msgspec.Struct, frozen=True, tag=True):
    pass


class Join(RankMessage, frozen=True):
    """A rank's first message to its leader."""

    rank: int
    settings: dict[str, str]  # that all nodes must share


class LoadModel(RankMessage, frozen=True):
    """Join the process groups and load a shard of the model. The reply is a `ShardInfo`."""

    host: str  # of node 0, as the others reach it
    store_port: int  # of torch.distributed's store


class DrafterInfo(msgspec.Struct, frozen=True):
    """What a rank has loaded of the drafter."""

    state_specs: list[tuple[StateSpec, int]]  # all are `draft`, and their layers are numbered on from the target's
    digests: dict[str, int]  # of its weights, and of whatever else changes its state, by name
    max_positions: int | None = None  # a smaller model's context, beyond which it drafts nothing


class ShardInfo(RankMessage, frozen=True):
    """What a rank has loaded, and how much memory it has left. The leader sizes the pool from these."""

    state_specs: list[tuple[StateSpec, int]]  # what each of its layers keeps, with the layer's index
    first_layer: int
    digests: dict[str, int]  # of its weights, by name
    fingerprint: dict[str, str]
    dtype: str
    pool_dtype: str
    vocab_size: int
    max_positions: int
    kernels: str
    threads: int
    supports_cuda_graphs: bool
    free_bytes: int  # its part of its node's once every rank has loaded, or what a GPU has for the pool
    weight_bytes: int = 0
    hardware: str = ""
    quantization: str | None = None  # of its weights: the method of --quantization, or the checkpoint's format
    drafter: DrafterInfo | None = None  # on the last pipeline stage
    is_dense_transformer: bool = False  # a model of our own, with no experts and no recurrent state


class InitCache(RankMessage, frozen=True):
    """Allocate the pool, compile the forward pass and start the transfer backends. The reply is a `CacheReady`."""

    layout: StateLayout
    limits: dict[str, int]  # the fields of `BatchLimits`, which is not imported here since it needs torch
    use_cuda_graphs: bool


class CacheReady(RankMessage, frozen=True):
    pass


class StepOutput(RankMessage, frozen=True):
    """The reply to a `StepInput`, in the order of its `sampling`."""

    tokens: list[SampledToken]
    prompt_logprobs: list[bytes] = []  # packed
    drafts: list[list[int]] = []  # of a `drafter_only` step, for each of its sequences


class ForgetSequences(RankMessage, frozen=True):
    """Sequences have been released, and no step follows that could say so."""

    seq_ids: list[int]


class RankHeartbeat(RankMessage, frozen=True):
    staging_bytes: int


RankCommand = (
    LoadModel
    | InitCache
    | StepInput
    | ForgetSequences
    | SetProfiler
    | transfer.OpenInlets
    | transfer.ConnectLinks
    | transfer.KeepInlets
    | transfer.FenceSession
    | transfer.DropLinks
    | transfer.StartWrite
    | transfer.AbandonWrite
    | transfer.VerifyChecksums
)
RankReply = ShardInfo | CacheReady | StepOutput | ProfilerResult | transfer.LinkResult | transfer.TransferResult
RankNotice = transfer.LinkBroken | RankHeartbeat | Fatal | Drain
"""What a rank tells its leader unasked."""
ReplyCallback = Callable[[Any], None]


class RpcRequest(RankMessage, frozen=True):
    """A command that wants a reply, on its way to a rank in another process."""

    number: int
    command: RankCommand


class RpcReply(RankMessage, frozen=True):
    number: int  # of its request
    body: RankReply


ToRank = RankCommand | RpcRequest | Fatal | Restart | Drain
ToLeader = RpcReply | RankNotice
