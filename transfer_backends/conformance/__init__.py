"""What every backend must do, checked between real processes that are frozen and killed along the way.

Run `python -m transfer_backends.conformance NAME`, or call `run` for each of `CHECKS` from a test.
"""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from transfer_backends import load
from transfer_backends.conformance.side import SIZE, ConformanceSide, pattern

__all__ = ["CHECKS", "ConformanceError", "run"]

PATIENCE = 60.0  # for what must happen
GLANCE = 0.5  # for what may
REUSED = 0xEE  # no pattern holds this byte
WHOLE = [(0, 0, SIZE)]
SCATTERED = [(SIZE - 3000 * index - 3000, 2900 * index, 1 + index % 2900) for index in range(5000)]


class ConformanceError(Exception):
    """The backend broke a promise of the interface."""


def expect(condition: object, promise: str) -> None:
    if not condition:
        raise ConformanceError(promise)


class Rig(contextlib.ExitStack):
    """A sender whose region holds a pattern, linked to a receiver whose region is zero."""

    def __init__(self, backend: str, devices: tuple[str, str] | None, options: dict[str, Any]) -> None:
        super().__init__()
        self._backend, self._options, kind = backend, options, load(backend)
        self._devices = dict(zip(("sender", "receiver"), devices or kind.devices[:1] * 2, strict=True))
        self.moves_bytes = kind.moves_bytes

    def start(self) -> None:
        self.sender, self.receiver = self.side("sender"), self.side("receiver")
        self.sender.call("fill", None)
        self.inlet, self.link = self.pair(self.receiver)

    def side(self, role: str) -> ConformanceSide:
        return self.enter_context(
            ConformanceSide(self._backend, self._devices[role], self._options | {"role": role}, PATIENCE)
        )

    def pair(self, receiver: ConformanceSide) -> tuple[int, int]:
        inlet, ticket = receiver.call("open_inlet")
        link = self.sender.call("connect", ticket)
        expect(isinstance(link, int), f"a fresh ticket must connect, but: {link}")
        return inlet, link

    def write(self, triples: list[tuple[int, int, int]], link: int | None = None) -> int:
        return int(self.sender.call("write", self.link if link is None else link, triples))

    def outcome(self, batch: int) -> str:
        """Waits until it has drained too."""
        outcome = str(self.sender.call("landed", batch, PATIENCE))
        expect(outcome != "pending", "every batch must land or fail")
        expect(self.sender.call("drained", batch, PATIENCE), "every batch must drain")
        return outcome

    def lands(self, triples: list[tuple[int, int, int]], link: int | None = None) -> None:
        expect((outcome := self.outcome(self.write(triples, link))) == "landed", f"a batch must land, but: {outcome}")

    def holds(self, triples: list[tuple[int, int, int]], receiver: ConformanceSide | None = None) -> bool:
        source, expected = pattern(), np.zeros(SIZE, np.uint8)
        for start, to, length in triples if self.moves_bytes else ():
            expected[to : to + length] = source[start : start + length]
        return bool((receiver or self.receiver).call("digest") == hashlib.sha256(expected.data).hexdigest())

    def fence(self) -> None:
        expect(self.receiver.call("fence", self.inlet, PATIENCE), "the fence must complete")

    def flood(self) -> list[int]:
        """More than a link moves in the time that it takes to freeze a process."""
        return list(self.sender.call("repeat", self.link, [WHOLE, SCATTERED], 20))


def pieces_of_every_size_land_and_nothing_else_changes(rig: Rig) -> None:
    large = [(5, (15 << 20) + 1, 9 << 20), *((7 * index, (25 << 20) + 70_001 * index, 70_000) for index in range(100))]
    batches = [rig.write(triples) for triples in (SCATTERED, [], large, [(SIZE - 1, SIZE - 1, 1)])]
    expect(all(rig.outcome(batch) == "landed" for batch in batches), "batches must land, the empty one too")
    expect(rig.holds([*SCATTERED, *large, (SIZE - 1, SIZE - 1, 1)]), "landed bytes must be readable, and no others")


def a_piece_out_of_bounds_fails_its_batch_and_writes_nothing(rig: Rig) -> None:
    for piece in ((0, SIZE - 1, 2), (SIZE, 0, 1), (0, -1, 1), (0, 0, -5), (0, 2**63 - 1, 2**63 - 1)):
        batch = rig.write([(0, 0, 8), piece], rig.pair(rig.receiver)[1])
        expect(rig.outcome(batch) != "landed" or not rig.moves_bytes, f"the piece {piece} must fail its batch")
    expect(rig.holds([]), "a batch with a piece out of bounds must write nothing")


def a_ticket_admits_one_link(rig: Rig) -> None:
    (_, spent), (unused, closed) = rig.receiver.call("open_inlet"), rig.receiver.call("open_inlet")
    rig.sender.call("connect", spent)
    expect(rig.receiver.call("fence", unused, PATIENCE), "an inlet that nobody entered must fence")
    for kind, ticket in (("spent", spent), ("closed", closed), ("malformed", b"junk".hex())):
        refused = isinstance(rig.sender.call("connect", ticket), str)
        expect(refused or not rig.moves_bytes, f"a {kind} ticket must raise TransferError")
    rig.lands(SCATTERED)


def nothing_lands_after_a_fence_and_a_new_link_works(rig: Rig) -> None:
    batches = rig.flood()
    rig.receiver.call("fence", rig.inlet, GLANCE)
    rig.sender.call("close", rig.link)
    rig.fence()
    rig.receiver.call("fill", 0)
    for batch in batches:
        rig.outcome(batch)
    expect(rig.outcome(rig.write(WHOLE)) != "landed" or not rig.moves_bytes, "a closed link must fail its batches")
    expect(rig.holds([]), "nothing may land after the fence")
    rig.lands(SCATTERED, rig.pair(rig.receiver)[1])
    expect(rig.holds(SCATTERED), "a new link must work after a fence")


def a_frozen_sender_cannot_write_through_a_fence(rig: Rig) -> None:
    batches = rig.flood()
    with rig.sender.frozen():
        if fenced := rig.receiver.call("fence", rig.inlet, 2 * GLANCE):
            rig.receiver.call("fill", 0)
            successor = rig.side("sender")  # whose endpoints may take the old one's addresses
            for _ in range(3):
                successor.call("connect", rig.receiver.call("open_inlet")[1])
    for batch in [*batches, rig.write(WHOLE)]:
        rig.outcome(batch)
    expect(not fenced or rig.holds([]), "nothing may land after the fence, even from a sender that wakes")
    rig.sender.call("close", rig.link)
    rig.fence()


def a_killed_sender_is_fenced(rig: Rig) -> None:
    rig.lands([(0, 0, 1)])
    with rig.receiver.frozen():  # so that bytes outlive their sender, in the receiver's socket
        rig.flood()
        rig.sender.call("landed", rig.write([]), GLANCE)
        rig.sender.kill()
    rig.fence()
    rig.receiver.call("fill", 0)
    rig.receiver.call("sleep", GLANCE)
    expect(rig.holds([]), "nothing may land after the fence, even from a sender that died")


def a_drained_source_is_not_read_again(rig: Rig) -> None:
    with rig.receiver.frozen():
        batches = rig.flood()
        rig.sender.call("landed", batches[0], GLANCE)
        rig.sender.call("close", rig.link)
        if all(rig.sender.call("drained", batch, 2 * GLANCE) for batch in batches):
            rig.sender.call("fill", REUSED)
    for batch in batches:
        rig.outcome(batch)
    rig.sender.call("fill", REUSED)
    rig.receiver.call("sleep", GLANCE)
    rig.fence()
    expect(not rig.receiver.call("contains", REUSED), "a source must not be read once its batch has drained")


def a_frozen_receiver_delays_no_other(rig: Rig) -> None:
    other = rig.side("receiver")
    with rig.receiver.frozen():
        rig.flood()
        rig.lands(SCATTERED, rig.pair(other)[1])
    expect(rig.holds(SCATTERED, other), "a second receiver must get its bytes")


def a_dead_receiver_fails_the_probe(rig: Rig) -> None:
    rig.lands([])
    rig.receiver.kill()
    for triples in ([], WHOLE):
        expect(rig.outcome(rig.write(triples)) != "landed" or not rig.moves_bytes, "a dead peer must fail a batch")
    rig.lands(SCATTERED, rig.pair(rig.side("receiver"))[1])


_CHECKS: dict[str, Callable[[Rig], None]] = {
    check.__name__: check
    for check in (
        pieces_of_every_size_land_and_nothing_else_changes,
        a_piece_out_of_bounds_fails_its_batch_and_writes_nothing,
        a_ticket_admits_one_link,
        nothing_lands_after_a_fence_and_a_new_link_works,
        a_frozen_sender_cannot_write_through_a_fence,
        a_killed_sender_is_fenced,
        a_drained_source_is_not_read_again,
        a_frozen_receiver_delays_no_other,
        a_dead_receiver_fails_the_probe,
    )
}
CHECKS = tuple(_CHECKS)


def run(check: str, backend: str, devices: tuple[str, str] | None = None, **options: Any) -> None:
    """Raises ConformanceError, or TransferError if the backend cannot start.

    `devices` are the sender's and the receiver's, by default the backend's first. `options` are fields of `Options`.
    """
    with Rig(backend, devices, options) as rig:
        try:
            rig.start()
            _CHECKS[check](rig)
        except (TimeoutError, ChildProcessError) as error:
            raise ConformanceError(str(error)) from error
