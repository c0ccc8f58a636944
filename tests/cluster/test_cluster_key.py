"""Who may speak to a worker that has a cluster key, and what a peer that speaks nonsense can do."""

import asyncio
import contextlib
import hmac
import itertools
import json
import random
import re
import socket
from pathlib import Path

import aiohttp
import msgspec
import numpy as np
import pytest
import xxhash

from pdserve.doctor.link_probe.messages import LinkProbeOffer, LinkProbeResult, LinkProbeTickets
from pdserve.errors import Failure, RequestError
from pdserve.handover.control import auth
from pdserve.handover.control.bootstrap import BootstrapServer
from pdserve.handover.control.channel import Channel, ChannelError
from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken, SamplingParams
from pdserve.state.layout import CacheGroup, Extent
from tests.support.backends import private_network
from tests.support.cluster import (
    PDSERVE,
    answer,
    body,
    http,
    in_background,
    in_room,
    leaving_client,
    run_pdserve,
    wait_for,
    with_variables,
)
from tests.support.garbage import garbled
from tests.support.models import prompt
from tests.support.needs import cases, need
from tests.support.peer import ScriptedReceiver, tickets
from transfer_backends import TransferError

OLD, NEW, OTHER = (letter * 32 for letter in "onx")
fresh = itertools.count()
ROUTE = "/route?engine_rank=0&target_dp_group=0&target_pp_rank=0"


@pytest.fixture(scope="module")
def cluster(module_servers, tiny, tmp_path_factory):
    """In the middle of a rotation: prefill has both keys, in a file from Windows, and decode still the old one."""
    file = tmp_path_factory.mktemp("key") / "keys.txt"
    file.write_bytes(f"\ufeff{NEW}\r\n\r\n{OLD} \r\n".encode())
    decode = {"launcher": with_variables(PDSERVE_CLUSTER_KEY=OLD)}
    return module_servers.cluster(tiny, prefill={"cluster_key_file": file}, decode=decode, transfer_backend="tcp")


@pytest.fixture(autouse=True)
def honest_pair_is_unharmed(cluster, colocated):
    yield
    cluster.wait_idle()
    request = body(prompt(50, next(fresh)))
    assert answer(cluster.generate(request)) == answer(colocated.generate(request))
    assert f"lost the prefill worker at 127.0.0.1:{cluster.prefill.flags['port']}" not in cluster.decode.log
    assert not any(key in server.log for key in (OLD, NEW) for server in (cluster.prefill, cluster.decode))


@pytest.fixture(scope="module")
def bootstrap(cluster):
    return f"http://127.0.0.1:{cluster.prefill.flags['bootstrap_port']}"


@pytest.fixture(scope="module")
def peer(cluster, tiny):
    return ScriptedReceiver(tiny, cluster.prefill, (NEW.encode(), OLD.encode()))


def signed(bootstrap, key, method, target, content=b""):
    challenge = http.get(f"{bootstrap}/challenge").text
    return {"Authorization": auth.authorization_header((key.encode(),), challenge, method, target, content)}


def test_without_the_key_only_health_answers(bootstrap):
    assert http.get(f"{bootstrap}/health").text == "OK"
    for method, target in (("GET", ROUTE), ("PUT", "/route"), ("GET", "/pair"), ("GET", "/measure")):
        for headers in ({}, signed(bootstrap, OTHER, method, target), {"Authorization": b"pdserve-key \xff.\xff zz"}):
            assert http.request(method, bootstrap + target, headers=headers).status_code == 401


def test_a_proof_serves_once_and_only_for_its_own_request(bootstrap):
    rank = {"rank_ip": "127.0.0.9", "rank_port": 9, "attn_tp_size": 2, "attn_tp_rank": 1}
    content, altered = json.dumps(rank).encode(), json.dumps(rank | {"attn_tp_rank": 0}).encode()
    headers = signed(bootstrap, OLD, "PUT", "/route", content)
    codes = [
        http.put(f"{bootstrap}/route", content=c, headers=headers).status_code for c in (altered, content, content)
    ]
    assert codes == [401, 200, 401]
    assert http.get(bootstrap + ROUTE, headers=signed(bootstrap, NEW, "GET", ROUTE)).json()["rank_ip"] == "127.0.0.1"


def test_the_recipe_in_the_docs_works(bootstrap):
    recipe = re.search(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/guides/security.md").read_text(), re.DOTALL
    )[1]
    names = {
        "httpx": http,
        "hmac": hmac,
        "server": bootstrap,
        "key": NEW,
        "method": "GET",
        "path_with_query": ROUTE,
        "body": b"",
    }
    exec(recipe, names)
    assert names["response"].status_code == 200


def test_a_stolen_proof_opens_a_connection_but_no_session(bootstrap):
    async def intrude():
        headers = signed(bootstrap, NEW, "GET", "/pair")
        async with aiohttp.ClientSession() as client, client.ws_connect(f"{bootstrap}/pair", headers=headers) as ws:
            await Channel(ws, 10, (OTHER.encode(),), caller=True).__aenter__()

    with pytest.raises(ChannelError, match="share no cluster key"):
        asyncio.run(intrude())


@pytest.mark.parametrize(("key", "cause"), [(OTHER, "keys differ"), (None, "only the other side")])
def test_a_worker_with_another_key_or_none_is_told_so(cluster, servers, tiny, key, cause):
    decode = servers.start("decode", model=tiny, launcher=with_variables(PDSERVE_CLUSTER_KEY=key) if key else PDSERVE)
    response = decode.wait().post("/generate", in_room(body("a"), cluster.prefill, 1))
    assert (response.status_code, cause in response.text, "PDSERVE_CLUSTER_KEY" in response.text) == (409, True, True)


def test_a_worker_with_a_key_does_not_pair_with_one_that_has_none(cluster, servers, tiny):
    prefill = servers.start("prefill", model=tiny).wait()
    response = cluster.decode.post("/generate", in_room(body("a"), prefill, 1))
    assert (response.status_code, "only this side has a cluster key" in response.text) == (409, True)


def test_beyond_loopback_a_worker_needs_a_key_or_trust(servers, tiny):
    with private_network() as private:
        need(private, "root and iproute2")
        for role in ("prefill", "decode"):
            done = run_pdserve(role, "--model", tiny, "--host", "0.0.0.0", timeout=60)
            assert (done.returncode, "--trust-network" in done.stderr, done.stderr.count("\n")) == (1, True, 1)
        servers.start("decode", "--trust-network", model=tiny, host="0.0.0.0").wait()


@pytest.mark.parametrize("damage", ["repeated", "altered", "dropped"])
def test_a_tampered_message_ends_its_session_and_is_counted(cluster, peer, damage):
    async def tamper():
        async with peer.session() as (channel, _):
            first, second = (channel._seal.wrap(msgspec.msgpack.encode(m.Ack(number))) for number in range(2))
            frames = {"repeated": [first, first], "altered": [first.replace(b"t\0", b"t\1")], "dropped": [second]}
            for frame in frames[damage]:
                await channel._socket.send_bytes(frame)
            await channel.receive(m.ToReceiver)

    before = cluster.prefill.metric("transfer_corruptions_total")
    with pytest.raises(RequestError, match="connection closed"):
        asyncio.run(tamper())
    wait_for(lambda: cluster.prefill.metric("transfer_corruptions_total") == before + 1)


def test_another_protocol_version_is_refused_by_name(peer):
    async def greet():
        async with peer.session(protocol=m.PROTOCOL_VERSION + 1) as (_, refusal):
            return refusal.failure

    assert "differ in protocol version" in asyncio.run(greet()).message


def ask(attempt, room, tokens):
    return m.Ask(attempt, room, m.request_digest(EngineRequest(0, tokens, SamplingParams(1, top_logprobs=0), 0)))


@pytest.mark.parametrize("aborted", [False, True])
def test_an_abort_that_overtakes_its_grant_means_that_nothing_is_written(cluster, peer, aborted):
    async def hand_over():
        async with peer.session() as (channel, _):
            channel.send(ask(0, room, tokens))
            assert await channel.receive(m.ToReceiver) == m.Offer(0)
            if aborted:
                channel.send(m.Abort(0, room, Failure(503, "changed my mind")))
            channel.send(m.Grant(0, 0, [Extent(CacheGroup.FULL, 0, 40, [3, 5, 7])]))
            last = await channel.receive(m.ToReceiver)
            channel.send(m.Ack(0))
            await asyncio.wrap_future(leg)
            await asyncio.sleep(0.2)
            return last

    memory, tokens, room = np.asarray(peer.backend.region.memory), prompt(40), 50 + aborted
    memory[:] = 0
    leg = in_background(cluster.prefill.post, "/generate", in_room(body(tokens), cluster.prefill, room))
    last = asyncio.run(hand_over())
    expected = (m.Stopped, 503, False) if aborted else (m.Commit, 200, True)
    assert (type(last), leg.result().status_code, memory.any()) == expected


@pytest.mark.parametrize("seeds", cases(range(50), rest=[range(50, 1500)]), ids=str)
def test_garbage_from_a_receiver_with_the_key_costs_it_the_connection_and_nothing_else(cluster, peer, seeds):
    async def converse(seed):
        rng, room, inlet = random.Random(seed), 1000 + seed, peer.backend.open_inlet("127.0.0.1")
        script = [
            peer.hello,
            tickets(inlet.ticket),
            ask(0, room, prompt(40)),
            m.Grant(0, 0, [Extent(CacheGroup.FULL, 0, 40, [3, 5, 7])]),
            rng.choice([m.Ack(0), m.Abort(0, room, Failure(503, "no"))]),
        ]
        wrong = rng.choice([0, 0, 1, 2, 3, 3, 4])
        script[wrong] = garbled(script[wrong], rng)
        with (
            contextlib.suppress(RequestError, TimeoutError),
            contextlib.closing(inlet),
            leaving_client(cluster.prefill, in_room(body(prompt(40)), cluster.prefill, room)),
        ):
            async with peer.channel() as channel, asyncio.timeout(0.3):
                for message in script:
                    channel.send(message)
                    if message is not script[-1]:
                        await channel.receive(m.Hello | m.LinkTickets | m.Refusal | m.ToReceiver)

    for seed in seeds:
        asyncio.run(converse(seed))


@pytest.mark.parametrize("seeds", cases(range(30), rest=[range(30, 1000)]), ids=str)
def test_garbage_from_a_sender_with_the_key_costs_it_the_request_and_nothing_else(cluster, peer, seeds):
    async def send_zeros(channel, _):
        rng, layout = random.Random(seed), peer.hello.layout
        wrong = rng.choice([0, 1, 2, 2, 2, 2, 3, 4]) if seed else None

        def say(index, message):
            channel.send(garbled(message, rng) if index == wrong else message)

        with contextlib.suppress(ChannelError, TimeoutError, TransferError):
            async with asyncio.timeout(0.3 if seed else 30):
                hello = await channel.receive(m.Hello)
                say(0, peer.hello)
                (ticket,) = (await channel.receive(m.LinkTickets)).tickets
                with contextlib.closing(peer.backend.connect(ticket.secret)) as link:
                    say(4, tickets(b""))
                    attempt = (await channel.receive(m.Ask)).attempt
                    say(1, m.Offer(attempt))
                    (wanted,) = (await channel.receive(m.Grant)).wanted
                    path, sent = rank_paths(layout, hello.layout)[0, 0, 0], Extent(CacheGroup.FULL, 0, 9, [0])
                    pieces = TransferPlan(path, layout, hello.layout, sent, wanted).pieces(range(3))
                    link.write(pieces).landed.result(10)
                    parts = [m.LandedRange(0, 0, 0, 0, 9, xxhash.xxh3_64_intdigest(bytes(pieces.nbytes)))]
                    if wrong == 3:
                        say(3, m.Abort(attempt, seed, Failure(503, "no")))
                    else:
                        say(
                            2,
                            m.Commit(
                                attempt,
                                [SampledToken(5, -1.0, PACKED_LOGPROB.pack(5, -1.0) + PACKED_LOGPROB.pack(6, -2.0))],
                                parts,
                                0,
                                0.1,
                                0.1,
                            ),
                        )
                    await channel.receive(m.Ack)

    async def converse():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await BootstrapServer(None, 30, peer.backend.options.keys, {"/pair": send_zeros}).start(listener)
            room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": listener.getsockname()[1], "bootstrap_room": seed}
            request = {"prompt": prompt(9, seed), "max_tokens": 2, "logprobs": 2} | room
            return await asyncio.to_thread(cluster.decode.post, "/v1/completions", request)

    np.asarray(peer.backend.region.memory)[:] = 0
    for seed in (0, *seeds):
        response = asyncio.run(converse())
        assert response.status_code == 200 or (seed and response.json()["error"]["message"]), seed


def test_garbage_on_every_port_costs_only_its_connection(cluster, peer):
    async def probe(ticket):
        async with peer.channel("/measure") as channel:
            await channel.receive(LinkProbeOffer)
            channel.send(LinkProbeTickets({"tcp": ticket}))
            return await channel.receive(LinkProbeResult)

    assert "malformed ticket" in asyncio.run(probe(b"junk")).problem
    rng = random.Random(0)
    for worker in (cluster.prefill, cluster.decode):
        for listener in (one for one in worker.processes()[1].net_connections() if one.status == "LISTEN"):
            for start in (
                b"",
                b"GET /pair HTTP/1.1\r\n",
                b"PUT /route HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n\r\n",
            ):
                with socket.create_connection(listener.laddr, 10) as connection:
                    connection.sendall(start + rng.randbytes(300))


def test_the_doctor_measures_the_link_with_the_key_and_not_without(cluster):
    def doctor(address, **variables):
        return run_pdserve("doctor", "--peer", address, env=variables, timeout=60)

    done = doctor(cluster.prefill.url, PDSERVE_CLUSTER_KEY=NEW)
    assert re.search(r"tcp +yes +[\d.]+ [MG]B/s in pieces of 1.5 kB.* round trip [\d.]+ ms", done.stdout), done
    assert done.returncode == 0
    wait_for(lambda: cluster.prefill.metric("staging_bytes") == 0)
    done = doctor(f"127.0.0.1:{cluster.prefill.flags['bootstrap_port']}")
    assert (done.returncode, "only the other side has a cluster key" in done.stderr) == (1, True)
