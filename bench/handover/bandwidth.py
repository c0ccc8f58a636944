"""Each backend and its baselines move 60 MiB between two processes, in turns, on the plans of fragmented pools."""

import ctypes
import json
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from bench.harness.figures import Figure
from bench.peers.transfer_engines import PEERS
from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.state.layout import CacheGroup, Component, Extent, StateLayout, StateSpec
from transfer_backends import Backend, Link, Options, Pieces, Region, load

LAYERS = 30
PAYLOAD = 60 << 20
POOL = 4 * PAYLOAD
BACKENDS = ("shm", "tcp", "mooncake", "nixl")
SMOL, LARGE = StateSpec("attention", 3, 2, 64), StateSpec("attention", 8, 2, 128)
SHAPES = {"6 KiB": (SMOL, 8), "12 KiB": (SMOL, 16), "64 KiB": (LARGE, 16)}  # a page in one layer
WHOLE = "2 MiB, unfragmented"


def plan(kv: StateSpec, page_size: int, pages: int, sides: list[list[int]]) -> Pieces:
    """The pieces from the sender's pages to the receiver's, which are the two `sides`, in pools of `pages`."""
    layout = StateLayout((Component(kv, tuple(range(LAYERS))),), "float16", page_size, (pages, 0, 0))
    sent, wanted = (Extent(CacheGroup.FULL, 0, len(side) * page_size, side) for side in sides)
    return TransferPlan(rank_paths(layout, layout)[0, 0, 0], layout, layout, sent, wanted).pieces(range(LAYERS))


def fragmented(kv: StateSpec, page_size: int) -> Pieces:
    """A random quarter of each pool's pages, in rising order, as the ledger hands them out."""
    pages = POOL // plan(kv, page_size, 1, [[0], [0]]).nbytes
    return plan(kv, page_size, pages, [sorted(random.Random(s).sample(range(pages), pages // 4)) for s in (1, 2)])


def plans() -> dict[str, Pieces]:
    whole = plan(LARGE, 16, 128, [list(range(32)), list(range(64, 96))])
    return {name: fragmented(*shape) for name, shape in SHAPES.items()} | {WHOLE: whole}


def digest(region: Region, offsets: list[int], lengths: list[int]) -> str:
    memory = region.memory
    return xxhash.xxh3_64_hexdigest(b"".join(memory[at : at + n] for at, n in zip(offsets, lengths, strict=True)))


def backends(region: Region) -> dict[str, Backend]:
    return {name: load(name)(region, Options(protocol=None if name == "shm" else "tcp")) for name in BACKENDS}


def receive() -> None:
    """The receiving process. It prints its addresses, and for each plan's name that it reads, a hash of what landed."""
    region, known = Region(POOL), plans()
    np.asarray(region.memory)[:] = 0
    peers = {name: peer(region, None) for name, peer in PEERS.items()}
    tickets = {name: backend.open_inlet("127.0.0.1").ticket.hex() for name, backend in backends(region).items()}
    print(json.dumps(tickets | {name: peer.descriptor for name, peer in peers.items()}), flush=True)
    for line in sys.stdin:
        landed = digest(region, *(column.tolist() for column in known[line.strip()][1:]))
        np.asarray(region.memory)[:] = 0
        print(landed, flush=True)


def through(link: Link, pieces: Pieces) -> None:
    link.write(pieces).landed.result()


def measure(rounds: int) -> list[Figure]:
    """Print a table of bandwidths, and return each backend's ratios to its baselines."""
    region, copy, known = Region(POOL), Region(PAYLOAD), plans()
    region.memory[:] = np.random.default_rng(0).bytes(POOL)
    command = [sys.executable, "-c", "from bench.handover.bandwidth import receive; receive()"]
    pipe, rates = subprocess.PIPE, defaultdict[tuple[str, str], list[float]](list)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2]) as receiver:
        assert receiver.stdin is not None and receiver.stdout is not None
        descriptors = json.loads(receiver.stdout.readline())
        movers: dict[str, Callable[[Pieces], object]] = {
            "one memory copy": lambda pieces: ctypes.memmove(copy.address, region.address, pieces.nbytes)
        }
        movers |= {name: peer(region, descriptors[name]).write for name, peer in PEERS.items()}
        for name, backend in backends(region).items():
            movers[name] = partial(through, backend.connect(bytes.fromhex(descriptors[name])))

        for shape, pieces in known.items():  # touches the memory, and shows that the bytes do cross
            sent = digest(region, pieces.source.tolist(), pieces.length.tolist())
            for name, move in movers.items():
                move(pieces)
                print(shape, file=receiver.stdin, flush=True)
                if receiver.stdout.readline().strip() != sent and not name.startswith("one "):
                    raise RuntimeError(f"{name} did not deliver the pieces of {shape}")
        turns = [(name, shape) for shape in known for name in movers]
        for index in range(rounds):
            random.Random(index).shuffle(turns)
            for name, shape in turns:
                began = time.perf_counter()
                movers[name](known[shape])
                rates[name, shape].append(known[shape].nbytes / (time.perf_counter() - began) / 1e9)
        receiver.kill()

    print("| GB/s, in pieces of |", " | ".join(known), "|\n|---|" + "---|" * len(known))
    for name in movers:
        cells = ("{1:.2f} ({0:.2f} to {2:.2f})".format(*statistics.quantiles(rates[name, shape])) for shape in known)
        print(f"| {name} |", " | ".join(cells), "|")

    def ratio(ours: str, peer: str, shape: str, target: float) -> Figure:
        typical = statistics.median(rates[ours, shape])
        detail = f"{typical / max(rates[peer, shape]):.2f} of its fastest turn"
        return Figure(
            f"{ours} / {peer}, {shape}", typical / statistics.median(rates[peer, shape]), target, None, detail
        )

    return [
        *(ratio("shm", "one memory copy", shape, 0.8) for shape in known),
        *(ratio("tcp", "one socket stream", shape, 0.8) for shape in known),
        *(ratio("tcp", "bare Mooncake", shape, 1.0) for shape in known),
        *(ratio("mooncake", "bare Mooncake", shape, 4.0 if shape == "6 KiB" else 0.9) for shape in known),
        *(ratio("nixl", "bare NIXL", shape, 0.9) for shape in known),
    ]
