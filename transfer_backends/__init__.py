"""Moves bytes between the registered memory of two processes. It knows no model and no request."""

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
    if name not in names():
        raise TransferError(f"unknown transfer backend {name!r}; installed: {', '.join(names())}")
    entry = entry_points(group=GROUP)[name]
    try:
        backend = entry.load()
    except Exception as error:  # another package's module may raise anything
        raise TransferError(f"the transfer backend {name!r} does not load from {entry.value}: {error!r}") from error
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise TransferError(f"the transfer backend {name!r} names {entry.value}, which is not a subclass of Backend")
    return backend
