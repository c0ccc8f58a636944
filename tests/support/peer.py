"""A decode worker played by hand, against a real prefill worker's bootstrap server."""

import contextlib

import msgspec

from pdserve.config import WorkerConfig
from pdserve.handover import messages as m
from pdserve.handover.calling import call
from pdserve.models.config import read_config
from pdserve.request import Address
from pdserve.worker.engine import Engine
from transfer_backends import Options, Region, load


def tickets(secret):
    return m.Tickets([m.Ticket(0, 0, "tcp", secret)])


class ScriptedReceiver:
    def __init__(self, model, prefill, keys):
        engine = Engine(WorkerConfig("colocated", str(model), max_total_tokens=256), model, read_config(model))
        self.hello = m.Hello(m.PROTOCOL, "scripted", engine.sizing.fingerprint, engine.pool.layout)
        self.backend = load("tcp")(Region(engine.pool.layout.nbytes(0)), Options(keys=keys))
        self._address, self._keys = Address("127.0.0.1", prefill.flags["bootstrap_port"]), keys

    def channel(self, path="/pair"):
        return call(self._address, path, self._keys, 30)

    @contextlib.asynccontextmanager
    async def session(self, **changes):
        """Yields the channel and the sender's answer."""
        inlet = self.backend.open_inlet("127.0.0.1")
        try:
            async with self.channel() as channel:
                channel.send(msgspec.structs.replace(self.hello, **changes))
                if isinstance(answer := await channel.receive(m.Hello | m.Refusal), m.Hello):
                    channel.send(tickets(inlet.ticket))
                    answer = await channel.receive(m.Tickets | m.Refusal)
                yield channel, answer
        finally:
            inlet.close().result(10)
