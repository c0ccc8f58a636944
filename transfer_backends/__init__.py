"""Transfer backends: they move bytes between the registered memory of two processes, and know no model or request.

interface.py, region.py          what a backend implements, and the memory that it moves. Start here.
shm.py, cuda_ipc.py, tcp.py      the backends that need no library
mooncake.py, nixl.py, ascend.py  those on transfer engines, which share engines/
fake.py                          one that moves nothing
sockets/                         the connection that every backend keeps: admission, and authenticated messages
cuda.py, staging.py, copying.py  copies on a GPU, through pinned memory, and on the host
conformance/                     the checks that every backend must pass
"""

from importlib.metadata import entry_points

from transfer_backends.interface import Backend, Batch, Inlet, Link, Options, Pieces, TransferError, check_bounds
from transfer_backends.region import Region

__all__ = [
    "Backend",
    "Batch",
    "Inlet",
    "Link",
    "Options",
    "Pieces",
    "Region",
    "TransferError",
    "check_bounds",
    "load",
    "names",
]

GROUP = "pdserve.transfer_backends"


def names() -> list[str]:
    """The installed backends, ours and those of other packages."""
    return sorted(entry_points(group=GROUP).names)


def load(name: str) -> type[Backend]:
    """The backend's class. Its `check` says whether it can run here."""
    installed = entry_points(group=GROUP)  # slow, since it reads the metadata of every package
    if name not in installed.names:
        raise TransferError(f"unknown transfer backend {name!r}; installed: {', '.join(names())}")
    entry = installed[name]
    try:
        backend = entry.load()
    except Exception as error:  # another package's module may raise anything
        raise TransferError(f"the transfer backend {name!r} does not load from {entry.value}: {error!r}") from error
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise TransferError(f"the transfer backend {name!r} names {entry.value}, which is not a subclass of Backend")
    return backend
