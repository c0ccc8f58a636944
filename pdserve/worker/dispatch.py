"""Which replica a command is for."""

from pdserve.protocol import Command, Reject
from pdserve.request import Request
from pdserve.worker.core import Core


def cores_for(command: Command, cores: list[Core]) -> list[Core]:
    """For a sender the room decides, so that a receiver knows whom to ask. Elsewhere the load does."""
    if not isinstance(command, Request | Reject):
        return cores
    if command.room is not None and command.sends:
        return [cores[command.room.number % len(cores)]]
    if occupied := [core for core in cores if command.room in core.receiver.rooms]:
        return occupied
    asked = command.replica if isinstance(command, Request) else None
    return [min(cores, key=Core.burden) if asked is None else cores[asked]]
