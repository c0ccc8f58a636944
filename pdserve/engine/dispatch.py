"""Which replica a command is for."""

from pdserve.engine.core import EngineCore
from pdserve.ipc.messages import CoreCommand, Reject
from pdserve.ipc.request import EngineRequest


def select_cores(command: CoreCommand, cores: list[EngineCore]) -> list[EngineCore]:
    """For a sender the room decides, so that a receiver knows whom to ask. Elsewhere the load does."""
    if not isinstance(command, EngineRequest | Reject):
        return cores
    if command.room is not None and command.is_sender:
        return [cores[command.room.number % len(cores)]]
    if occupied := [core for core in cores if command.room in core.receiver.rooms]:
        return occupied
    asked = command.replica if isinstance(command, EngineRequest) else None
    return [min(cores, key=EngineCore.queue_depth) if asked is None else cores[asked]]
