"""What the session manager needs of the engine. The engine imports the hand-over, and never the other way round."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from pdserve.config import WorkerConfig
from pdserve.handover.data.commands import ConnectLinks, DropLinks, FenceSession, KeepInlets, OpenInlets
from pdserve.handover.protocol.receiver import Receiver
from pdserve.handover.protocol.sender import Sender
from pdserve.scheduler import Scheduler
from pdserve.state.layout import StateLayout


class WorkerDescription(Protocol):
    """What a worker tells its peers of itself."""

    @property
    def config(self) -> WorkerConfig: ...

    @property
    def fingerprint(self) -> dict[str, str]: ...

    @property
    def layout(self) -> StateLayout: ...


class CoreLike(Protocol):
    """The state machines of one replica. They may be touched only within `EngineLoopLike.event`."""

    @property
    def sender(self) -> Sender: ...

    @property
    def receiver(self) -> Receiver: ...

    @property
    def scheduler(self) -> Scheduler: ...


class ExecutorLike(Protocol):
    """Sends a command to all the ranks of one replica, and collects any replies."""

    def broadcast(self, command: KeepInlets | DropLinks, /) -> None: ...

    def collective_rpc(self, command: FenceSession, on_replies: Callable[[list[Any]], None], /) -> None: ...

    async def collective_rpc_async(self, command: OpenInlets | ConnectLinks | FenceSession, /) -> list[Any]: ...


class ReplicaLike(Protocol):
    @property
    def core(self) -> CoreLike: ...

    @property
    def executor(self) -> ExecutorLike: ...


class EngineLoopLike(Protocol):
    @property
    def replicas(self) -> Sequence[ReplicaLike]: ...

    def event(self) -> AbstractContextManager[float]:
        """Lock the cores for one event, and yield its time. The actions that it causes are carried out afterwards."""
