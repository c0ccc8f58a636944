"""Which replica a command is for."""

from pdserve.protocol import Cancel, Command
from pdserve.worker.core import Core


def cores_for(command: Command, cores: list[Core]) -> list[Core]:
    """On a prefill worker the room decides, so that a receiver knows whom to ask. Elsewhere the least busy gets it."""
    if isinstance(command, Cancel):
        return cores
    if command.room is not None and cores[0].role == "prefill":
        return [cores[command.room.number % len(cores)]]
    return [core for core in cores if command.room in core.receiver.rooms] or [min(cores, key=Core.burden)]
