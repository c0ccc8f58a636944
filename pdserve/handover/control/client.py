"""The calling side of a bootstrap server: from its address to a channel with the worker behind it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from pdserve.config import Address
from pdserve.errors import RequestError, one_line
from pdserve.handover.control.auth import authorization_header
from pdserve.handover.control.bootstrap import ROUTE_QUERY_NAMES, RankAddress
from pdserve.handover.control.channel import Channel, ChannelError, max_message_bytes
from pdserve.handover.protocol.messages import PROTOCOL_VERSION, describe_protocol_mismatch

SAME_KEY = "Give both the same PDSERVE_CLUSTER_KEY or --cluster-key-file"
MAX_RESPONSE_BYTES = 4096


@contextlib.asynccontextmanager
async def open_channel(address: Address, path: str, keys: tuple[bytes, ...], timeout: float) -> AsyncIterator[Channel]:
    """Look a worker's leader up at its bootstrap server, and open a channel to its service at `path`.

    `timeout` limits the connecting, and then any silence on the channel. Whatever goes wrong on the way, or later on
    the channel, comes out as a RequestError.
    """
    try:
        async with aiohttp.ClientSession() as client:
            async with asyncio.timeout(timeout):
                leader = await _look_up_leader(client, address, keys)
                headers = await _auth_headers(client, leader, keys, path)
                url = f"http://{leader}{path}"
                connection = await client.ws_connect(url, headers=headers, max_msg_size=max_message_bytes(path))
            async with Channel(connection, timeout, keys, caller=True) as channel:
                yield channel
    except TimeoutError as error:
        raise RequestError(f"no answer within {timeout:g} s", 503) from error
    except aiohttp.ClientConnectorError as error:
        raise RequestError("nothing can be reached there", 503) from error
    except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError, RecursionError, ChannelError) as error:
        raise RequestError(one_line(error), 503) from error


async def _look_up_leader(client: aiohttp.ClientSession, server: Address, keys: tuple[bytes, ...]) -> Address:
    """The address of rank 0. This is also where a worker of another protocol version is refused."""
    target = "/route?" + "&".join(f"{name}=0" for name in ROUTE_QUERY_NAMES)
    headers = await _auth_headers(client, server, keys, target)
    async with client.get(f"http://{server}{target}", headers=headers, allow_redirects=False) as response:
        if response.status == 401:
            problem = "their cluster keys differ" if keys else "only the other side has a cluster key"
            raise RequestError(f"{problem}. {SAME_KEY}", 409)
        leader = msgspec.json.decode(await _read_small_body(response), type=RankAddress)
    if leader.protocol != PROTOCOL_VERSION:
        raise RequestError(describe_protocol_mismatch(decode=PROTOCOL_VERSION, prefill=leader.protocol), 409)
    return Address(leader.rank_ip, leader.rank_port)


async def _auth_headers(
    client: aiohttp.ClientSession, server: Address, keys: tuple[bytes, ...], target: str
) -> dict[str, str]:
    """The headers that prove a cluster key for one GET of `target`, with a challenge that this fetches."""
    if not keys:
        return {}
    async with client.get(f"http://{server}/challenge", allow_redirects=False) as response:
        if response.status == 204:
            raise RequestError(f"only this side has a cluster key. {SAME_KEY}", 409)
        challenge = (await _read_small_body(response)).decode()
    return {"Authorization": authorization_header(keys, challenge, "GET", target)}


async def _read_small_body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200 or not 0 < (response.content_length or 0) < MAX_RESPONSE_BYTES:
        raise RequestError(f"GET {response.url.path} gave {response.status}, so that is not a bootstrap port", 502)
    return await response.read()
