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

LONG_WAIT_SECONDS = 60.0  # for what must happen
SHORT_WAIT_SECONDS = 0.5  # for what may or may not
REUSED = 0xEE  # no pattern holds this byte
WHOLE = [(0, 0, SIZE)]
SCATTERED = [(SIZE - 3000 * index - 3000, 2900 * index, 1 + index % 2900) for index in range(5000)]


class ConformanceError(Exception):
    """The backend broke a promise of the interface."""


def expect(condition: object, promise: str) -> None:
    if not condition:
        raise ConformanceError(promise)


class LinkedPair(contextlib.ExitStack):
    """A sender whose region holds a pattern, linked to a receiver whose region is zero."""

    def __init__(self, backend: str, devices: tuple[str, str] | None, options: dict[str, Any]) -> None:
        super().__init__()
        self._backend = backend
        self._options = options
        kind = load(backend)
        self._devices = dict(zip(("sender", "receiver"), devices or kind.devices[:1] * 2, strict=True))
        self.moves_bytes = kind.moves_bytes

    def start(self) -> None:
        self.sender, self.receiver = self.side("sender"), self.side("receiver")
        self.sender.call("fill", None)
        self.inlet, self.link = self.new_link(self.receiver)

    def side(self, role: str) -> ConformanceSide:
        """Start a further process in this role."""
        return self.enter_context(
            ConformanceSide(self._backend, self._devices[role], self._options | {"role": role}, LONG_WAIT_SECONDS)
        )

    def new_link(self, receiver: ConformanceSide) -> tuple[int, int]:
        """Link the sender to a new inlet of this receiver, and return the indexes of the inlet and the link."""
        inlet, ticket = receiver.call("open_inlet")
        link = self.sender.call("connect", ticket)
        expect(isinstance(link, int), f"a fresh ticket must connect, but: {link}")
        return inlet, link

    def write(self, triples: list[tuple[int, int, int]], link: int | None = None) -> int:
        return int(self.sender.call("write", self.link if link is None else link, triples))

    def outcome(self, batch: int) -> str:
        """ "landed", or why the batch has failed. It waits until the batch has drained too."""
        outcome = str(self.sender.call("landed", batch, LONG_WAIT_SECONDS))
        expect(outcome != "pending", "every batch must land or fail")
        expect(self.sender.call("drained", batch, LONG_WAIT_SECONDS), "every batch must drain")
        return outcome

    def lands(self, triples: list[tuple[int, int, int]], link: int | None = None) -> None:
        expect((outcome := self.outcome(self.write(triples, link))) == "landed", f"a batch must land, but: {outcome}")

    def holds(self, triples: list[tuple[int, int, int]], receiver: ConformanceSide | None = None) -> bool:
        """Whether the receiver's region has these pieces of the pattern, and zeros elsewhere."""
        source, expected = pattern(), np.zeros(SIZE, np.uint8)
        for start, to, length in triples if self.moves_bytes else ():
            expected[to : to + length] = source[start : start + length]
        return bool((receiver or self.receiver).call("digest") == hashlib.sha256(expected.data).hexdigest())

    def fence(self) -> None:
        expect(self.receiver.call("fence", self.inlet, LONG_WAIT_SECONDS), "the fence must complete")

    def flood(self) -> list[int]:
        """Start more batches than a link moves in the time that it takes to freeze a process."""
        return list(self.sender.call("repeat", self.link, [WHOLE, SCATTERED], 20))


def pieces_of_every_size_land_and_nothing_else_changes(pair: LinkedPair) -> None:
    large = [(5, (15 << 20) + 1, 9 << 20), *((7 * index, (25 << 20) + 70_001 * index, 70_000) for index in range(100))]
    batches = [pair.write(triples) for triples in (SCATTERED, [], large, [(SIZE - 1, SIZE - 1, 1)])]
    expect(all(pair.outcome(batch) == "landed" for batch in batches), "batches must land, the empty one too")
    expect(pair.holds([*SCATTERED, *large, (SIZE - 1, SIZE - 1, 1)]), "landed bytes must be readable, and no others")


def a_piece_out_of_bounds_fails_its_batch_and_writes_nothing(pair: LinkedPair) -> None:
    for piece in ((0, SIZE - 1, 2), (SIZE, 0, 1), (0, -1, 1), (0, 0, -5), (0, 2**63 - 1, 2**63 - 1)):
        batch = pair.write([(0, 0, 8), piece], pair.new_link(pair.receiver)[1])
        expect(pair.outcome(batch) != "landed" or not pair.moves_bytes, f"the piece {piece} must fail its batch")
    expect(pair.holds([]), "a batch with a piece out of bounds must write nothing")


def a_ticket_admits_one_link(pair: LinkedPair) -> None:
    (_, spent), (unused, closed) = pair.receiver.call("open_inlet"), pair.receiver.call("open_inlet")
    pair.sender.call("connect", spent)
    expect(pair.receiver.call("fence", unused, LONG_WAIT_SECONDS), "an inlet that nobody entered must fence")
    for kind, ticket in (("spent", spent), ("closed", closed), ("malformed", b"junk".hex())):
        refused = isinstance(pair.sender.call("connect", ticket), str)
        expect(refused or not pair.moves_bytes, f"a {kind} ticket must raise TransferError")
    pair.lands(SCATTERED)


def nothing_lands_after_a_fence_and_a_new_link_works(pair: LinkedPair) -> None:
    batches = pair.flood()
    pair.receiver.call("fence", pair.inlet, SHORT_WAIT_SECONDS)
    pair.sender.call("close", pair.link)
    pair.fence()
    pair.receiver.call("fill", 0)
    for batch in batches:
        pair.outcome(batch)
    expect(pair.outcome(pair.write(WHOLE)) != "landed" or not pair.moves_bytes, "a closed link must fail its batches")
    expect(pair.holds([]), "nothing may land after the fence")
    pair.lands(SCATTERED, pair.new_link(pair.receiver)[1])
    expect(pair.holds(SCATTERED), "a new link must work after a fence")


def a_frozen_sender_cannot_write_through_a_fence(pair: LinkedPair) -> None:
    batches = pair.flood()
    with pair.sender.frozen():
        if fenced := pair.receiver.call("fence", pair.inlet, 2 * SHORT_WAIT_SECONDS):
            pair.receiver.call("fill", 0)
            successor = pair.side("sender")  # whose endpoints may take the old one's addresses
            for _ in range(3):
                successor.call("connect", pair.receiver.call("open_inlet")[1])
    for batch in [*batches, pair.write(WHOLE)]:
        pair.outcome(batch)
    expect(not fenced or pair.holds([]), "nothing may land after the fence, even from a sender that wakes")
    pair.sender.call("close", pair.link)
    pair.fence()


def a_killed_sender_is_fenced(pair: LinkedPair) -> None:
    pair.lands([(0, 0, 1)])
    with pair.receiver.frozen():  # so that bytes outlive their sender, in the receiver's socket
        pair.flood()
        pair.sender.call("landed", pair.write([]), SHORT_WAIT_SECONDS)
        pair.sender.kill()
    pair.fence()
    pair.receiver.call("fill", 0)
    pair.receiver.call("sleep", SHORT_WAIT_SECONDS)
    expect(pair.holds([]), "nothing may land after the fence, even from a sender that died")


def a_drained_source_is_not_read_again(pair: LinkedPair) -> None:
    with pair.receiver.frozen():
        batches = pair.flood()
        pair.sender.call("landed", batches[0], SHORT_WAIT_SECONDS)
        pair.sender.call("close", pair.link)
        if all(pair.sender.call("drained", batch, 2 * SHORT_WAIT_SECONDS) for batch in batches):
            pair.sender.call("fill", REUSED)
    for batch in batches:
        pair.outcome(batch)
    pair.sender.call("fill", REUSED)
    pair.receiver.call("sleep", SHORT_WAIT_SECONDS)
    pair.fence()
    expect(not pair.receiver.call("contains", REUSED), "a source must not be read once its batch has drained")


def a_frozen_receiver_delays_no_other(pair: LinkedPair) -> None:
    other = pair.side("receiver")
    with pair.receiver.frozen():
        pair.flood()
        pair.lands(SCATTERED, pair.new_link(other)[1])
    expect(pair.holds(SCATTERED, other), "a second receiver must get its bytes")


def a_dead_receiver_fails_the_probe(pair: LinkedPair) -> None:
    pair.lands([])
    pair.receiver.kill()
    for triples in ([], WHOLE):
        expect(pair.outcome(pair.write(triples)) != "landed" or not pair.moves_bytes, "a dead peer must fail a batch")
    pair.lands(SCATTERED, pair.new_link(pair.side("receiver"))[1])


_CHECKS: dict[str, Callable[[LinkedPair], None]] = {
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
    """Run one of `CHECKS` on a backend. Raises ConformanceError, or TransferError if the backend cannot start.

    `devices` are the sender's and the receiver's, by default the backend's first. `options` are fields of `Options`.
    """
    with LinkedPair(backend, devices, options) as pair:
        try:
            pair.start()
            _CHECKS[check](pair)
        except (TimeoutError, ChildProcessError) as error:
            raise ConformanceError(str(error)) from error
