"""A decode worker played by hand, against a real prefill worker's bootstrap server."""

import contextlib

import msgspec

from pdserve.config import Address, WorkerConfig
from pdserve.engine.offline import OfflineEngine
from pdserve.handover.control.client import open_channel
from pdserve.handover.protocol import messages as m
from pdserve.models.loading.config import read_config
from transfer_backends import Options, Region, load


def tickets(secret):
    return m.LinkTickets([m.LinkTicket(0, 0, "tcp", secret)])


class ScriptedReceiver:
    def __init__(self, model, prefill, keys):
        engine = OfflineEngine(WorkerConfig("colocated", str(model), max_total_tokens=256), model, read_config(model))
        self.hello = m.Hello(m.PROTOCOL_VERSION, "scripted", engine.sizing.fingerprint, engine.pool.layout)
        self.backend = load("tcp")(Region(engine.pool.layout.nbytes(0)), Options(keys=keys))
        self._address, self._keys = Address("127.0.0.1", prefill.flags["bootstrap_port"]), keys

    def channel(self, path="/pair"):
        return open_channel(self._address, path, self._keys, 30)

    @contextlib.asynccontextmanager
    async def session(self, **changes):
        """Yields the channel and the sender's answer."""
        inlet = self.backend.open_inlet("127.0.0.1")
        try:
            async with self.channel() as channel:
                channel.send(msgspec.structs.replace(self.hello, **changes))
                if isinstance(answer := await channel.receive(m.Hello | m.Refusal), m.Hello):
                    channel.send(tickets(inlet.ticket))
                    answer = await channel.receive(m.LinkTickets | m.Refusal)
                yield channel, answer
        finally:
            inlet.close().result(10)
