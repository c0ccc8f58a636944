"""Moves bytes between the registered memory of two processes. It knows no model and no request."""

from importlib.metadata import entry_points

from transfer_backends.interface import Backend, Batch, Inlet, Link, Options, Pieces, TransferError
from transfer_backends.region import Region

__all__ = ["Backend", "Batch", "Inlet", "Link", "Options", "Pieces", "Region", "TransferError", "load", "names"]

GROUP = "pdserve.transfer_backends"


def names() -> list[str]:
    """The installed backends, ours and those of other packages."""
    return sorted(entry_points(group=GROUP).names)


def load(name: str) -> type[Backend]:
    if name not in names():
        raise TransferError(f"unknown transfer backend {name!r}; installed: {', '.join(names())}")
    backend: type[Backend] = entry_points(group=GROUP)[name].load()
    return backend
