"""What links share: one writing thread, and the two ways in which a batch is known to have landed."""

import contextlib
import queue
import select
import socket
import threading
from abc import abstractmethod
from concurrent.futures import Future, InvalidStateError

from transfer_backends.interface import Batch, Link, Pieces, TransferError, check_bounds
from transfer_backends.sockets.stream import ACK, SealedStream, hang_up


class QueuedLink(Link):
    """Writes batches in order, on a thread of its own. After one failure, every later batch fails."""

    def __init__(self, own_bytes: int, peer_bytes: int) -> None:
        self._own_bytes = own_bytes
        self._peer_bytes = peer_bytes
        self._queue: queue.SimpleQueue[tuple[Pieces, Batch] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._ending: str | None = None  # why it is closed
        threading.Thread(target=self._work, name="transfer-link", daemon=True).start()

    @abstractmethod
    def _send(self, pieces: Pieces, batch: Batch) -> None:
        """Read the source, and see to it that `batch.landed` completes. If this raises, the batch fails."""

    @abstractmethod
    def _release(self) -> None:
        """Called once, after the last `_send`. When it returns, nothing reads the source."""

    def write(self, pieces: Pieces) -> Batch:
        batch = Batch()
        with self._lock:
            if self._ending is None:
                self._queue.put((pieces, batch))
                return batch
        self._fail(batch.landed)
        batch.drained.set_result(None)
        return batch

    def close(self) -> None:
        self._end("the link is closed")

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ending = self._ending or reason
            self._queue.put(None)

    def _raise_if_ended(self) -> None:
        if self._ending is not None:
            raise TransferError(self._ending)

    def _fail(self, landed: Future[None]) -> None:
        with contextlib.suppress(InvalidStateError):
            landed.set_exception(TransferError(self._ending))

    def _work(self) -> None:
        """The writing thread. A failed batch drains only after `_release`, since until then it may be read."""
        failed = []
        while (item := self._queue.get()) is not None:
            pieces, batch = item
            try:
                self._raise_if_ended()
                check_bounds(pieces.source, pieces.length, self._own_bytes)
                check_bounds(pieces.destination, pieces.length, self._peer_bytes)
                self._send(pieces, batch)
            except (OSError, TransferError) as error:
                self._end(str(error))
                self._fail(batch.landed)
                failed.append(batch)
            else:
                batch.drained.set_result(None)
        self._release()
        for batch in failed:
            batch.drained.set_result(None)


class MappedLink(QueuedLink):
    """A link that writes to the receiver's memory by itself, through a mapping that the receiver cannot take back.

    The connection carries nothing. The receiver closes its half to end the link, and ours closing is its fence.
    """

    def __init__(self, own_bytes: int, peer_bytes: int, connection: socket.socket) -> None:
        self._connection = connection
        connection.setblocking(False)
        super().__init__(own_bytes, peer_bytes)

    @abstractmethod
    def _copy(self, pieces: Pieces) -> None:
        """Return once they have landed."""

    @abstractmethod
    def _unmap(self) -> None:
        """When this returns, nothing more can land."""

    def _send(self, pieces: Pieces, batch: Batch) -> None:
        with contextlib.suppress(BlockingIOError):
            self._connection.recv(1)
            raise TransferError("the receiver has closed its inlet or exited")
        if len(pieces.length):
            self._copy(pieces)
        batch.landed.set_result(None)

    def _release(self) -> None:
        self._unmap()
        self._connection.close()


class AckedLink(QueuedLink):
    """A link whose receiver answers each table: with ACK once its pieces have landed, and PROGRESS until then."""

    def __init__(self, own_bytes: int, peer_bytes: int, stream: SealedStream, timeout: float) -> None:
        self._stream = stream
        self._timeout = timeout
        self._expected: queue.SimpleQueue[Future[None] | None] = queue.SimpleQueue()  # one for each unanswered table
        stream.connection.settimeout(None)
        threading.Thread(target=self._collect, name="transfer-acks", daemon=True).start()
        super().__init__(own_bytes, peer_bytes)

    def _end(self, reason: str) -> None:
        super()._end(reason)
        hang_up(self._stream.connection)

    def _release(self) -> None:
        self._expected.put(None)

    def _collect(self) -> None:
        """The thread that reads the receiver's answers, and fails the link if they stay away."""
        answers = select.poll()
        answers.register(self._stream.connection, select.POLLIN)
        with self._stream.connection:
            while (acknowledged := self._expected.get()) is not None:
                try:
                    answer = None
                    while answer != ACK:
                        self._raise_if_ended()
                        if not answers.poll(min(self._timeout, 1e6) * 1000):
                            raise TimeoutError(f"no progress on the link for {self._timeout:g} s")
                        answer = self._stream.receive()
                except (OSError, TransferError) as error:
                    self._end(str(error))
                    self._fail(acknowledged)
                else:
                    with contextlib.suppress(InvalidStateError):
                        acknowledged.set_result(None)
