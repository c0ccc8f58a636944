"""The machine's RDMA devices, and which of them a rank uses."""

import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

from transfer_backends.interface import Options, TransferError

log = logging.getLogger(__name__)

SYS = Path("/sys")
NODES = Path("/dev/infiniband")


class RdmaDevice(NamedTuple):
    name: str
    port: int | None  # the first that is up
    node: int  # NUMA; -1 where unknown
    pci_path: Path  # its path through the PCI bridges
    problem: str | None  # why it cannot be used


def devices() -> list[RdmaDevice]:
    """All the RDMA devices in /sys, usable or not."""
    found = []
    for folder in sorted((SYS / "class/infiniband").glob("*")):
        ports = sorted(int(port.name) for port in folder.glob("ports/*") if _read(port / "state").endswith(" ACTIVE"))
        # A container sees every device of its host in /sys, but can open only those that it was given.
        opens = any(os.access(NODES / verbs.name, os.W_OK) for verbs in folder.glob("device/infiniband_verbs/*"))
        problem = None
        if not ports:
            problem = "no port of it is up"
        elif not opens:
            problem = f"it has no usable file in {NODES}"
        pci_path = (folder / "device").resolve()
        found.append(RdmaDevice(folder.name, ports[0] if ports else None, _node(folder / "device"), pci_path, problem))
    return found


def choose(options: Options, pci: str | None = None) -> list[RdmaDevice]:
    """This rank's devices, for memory on the host or at this PCI address. An empty list means TCP."""
    configured = options.ib_device is not None or options.ib_traffic_class is not None
    if options.protocol == "tcp":
        if configured:
            raise TransferError("an RDMA device or traffic class is given, but the protocol is tcp")
        return []
    wanted = None if options.ib_device is None else _configured_names(options.ib_device, options)
    known = {device.name: device for device in devices()}
    usable = [device for device in known.values() if device.problem is None]
    if not usable and (options.protocol == "rdma" or configured):
        causes = "; ".join(f"{device.name}: {device.problem}" for device in known.values())
        raise TransferError(
            f"RDMA is asked for, but this machine has no RDMA device that works ({causes or 'none is in /sys'}). "
            "Give it one, or pass --transfer-protocol tcp" + (" and no --ib- flag" if configured else "")
        )
    if wanted is None:
        # Ranks on the host share the nearest devices out. A GPU's nearest are its own.
        nearest = _nearest(usable, pci)
        if pci:
            return nearest
        return [known[name] for name in _devices_of_rank([device.name for device in nearest], options)]
    for name in wanted:
        if name not in known:
            raise TransferError(f"there is no RDMA device {name!r}; this machine has {', '.join(known)}")
        if known[name].problem:
            raise TransferError(f"the RDMA device {name} cannot be used: {known[name].problem}")
    return [known[name] for name in wanted]


def describe(chosen: list[RdmaDevice]) -> str:
    return f"rdma on {', '.join(device.name for device in chosen)}" if chosen else "tcp"


def announce(engine: str, options: Options, chosen: list[RdmaDevice]) -> None:
    """Log what an engine will use, as a warning if it is TCP for want of RDMA."""
    if chosen or options.protocol:
        log.info("%s uses %s", engine, describe(chosen))
    else:
        log.warning("warning: %s uses tcp, since this machine has no RDMA device that works", engine)


def _configured_names(text: str, options: Options) -> list[str]:
    """This rank's devices by --ib-device, which is a list or a JSON object of lists by rank."""
    if not text.lstrip().startswith("{"):
        return _devices_of_rank(_split(text), options)
    try:
        by_rank = json.loads(text)
    except ValueError as error:
        raise TransferError(f"the RDMA devices by rank are not valid JSON: {error}") from error
    if not isinstance(names := by_rank.get(str(options.rank)), str):
        raise TransferError(f'the RDMA devices by rank lack an entry such as "{options.rank}": "mlx5_0"')
    return _split(names)


def _split(text: str) -> list[str]:
    if not (names := list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))):
        raise TransferError("the list of RDMA devices is empty")
    return names


def _devices_of_rank(names: list[str], options: Options) -> list[str]:
    """Deal devices out to the ranks in order: several to each, or one to several neighbours if there are too few."""
    start, stop = (len(names) * rank // options.ranks for rank in (options.rank, options.rank + 1))
    return names[start : max(stop, start + 1)]


def _nearest(usable: list[RdmaDevice], pci: str | None) -> list[RdmaDevice]:
    """The devices nearest to the memory: on its NUMA node if any are, and behind the most PCI bridges in common."""
    if pci is None:
        cpus = SYS / "devices/system/cpu"
        nodes = {int(node.name[4:]) for cpu in os.sched_getaffinity(0) for node in cpus.glob(f"cpu{cpu}/node[0-9]*")}
        pci_path = Path()
    else:
        folder = SYS / "bus/pci/devices" / pci.lower()
        nodes = {_node(folder)}
        pci_path = folder.resolve()

    def closeness(device: RdmaDevice) -> tuple[bool, int]:
        return device.node in nodes, len(set(pci_path.parents) & set(device.pci_path.parents))

    best = max(map(closeness, usable), default=None)
    return [device for device in usable if closeness(device) == best]


def _node(folder: Path) -> int:
    return int(_read(folder / "numa_node") or -1)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
