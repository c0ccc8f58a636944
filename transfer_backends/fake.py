"""Reports every batch as landed and moves nothing, so that one side can be measured alone."""

from concurrent.futures import Future

from transfer_backends.interface import Backend, Batch, Inlet, Link, Pieces


class FakeBackend(Backend):
    """The `fake` backend."""

    moves_bytes = False
    devices = ("cpu", "cuda", "npu")

    def open_inlet(self, host: str) -> Inlet:
        return _FakeInlet()

    def connect(self, ticket: bytes) -> Link:
        return _FakeLink()

    def close(self) -> None:
        pass


class _FakeInlet(Inlet):
    ticket = b""

    def close(self) -> Future[None]:
        return _done()


class _FakeLink(Link):
    def write(self, pieces: Pieces) -> Batch:
        return Batch(_done(), _done())

    def close(self) -> None:
        pass


def _done() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future
