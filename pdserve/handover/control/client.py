"""The caller's side of a bootstrap server: from its address to a channel with the worker behind it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from pdserve.errors import RequestError, one_line
from pdserve.handover.control import auth
from pdserve.handover.control.bootstrap import ROUTE_QUERY_NAMES, RankAddress
from pdserve.handover.control.channel import Channel, ChannelError, max_message_bytes
from pdserve.handover.protocol import messages as m
from pdserve.ipc.request import Address

SAME_KEY = "Give both the same PDSERVE_CLUSTER_KEY or --cluster-key-file"


@contextlib.asynccontextmanager
async def open_channel(address: Address, path: str, keys: tuple[bytes, ...], patience: float) -> AsyncIterator[Channel]:
    """What goes wrong on the way, or on the channel, comes out as a RequestError."""
    try:
        async with aiohttp.ClientSession() as client:
            async with asyncio.timeout(patience):
                route = await _look_up(client, address, keys)
                headers = await _credentials(client, route, keys, path)
                url = f"http://{route}{path}"
                connection = await client.ws_connect(url, headers=headers, max_msg_size=max_message_bytes(path))
            async with Channel(connection, patience, keys, caller=True) as channel:
                yield channel
    except TimeoutError as error:
        raise RequestError(f"no answer within {patience:g} s", 503) from error
    except aiohttp.ClientConnectorError as error:
        raise RequestError("nothing can be reached there", 503) from error
    except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError, RecursionError, ChannelError) as error:
        raise RequestError(one_line(error), 503) from error


async def _look_up(client: aiohttp.ClientSession, address: Address, keys: tuple[bytes, ...]) -> Address:
    target = "/route?" + "&".join(f"{name}=0" for name in ROUTE_QUERY_NAMES)
    headers = await _credentials(client, address, keys, target)
    async with client.get(f"http://{address}{target}", headers=headers, allow_redirects=False) as response:
        if response.status == 401:
            problem = "their cluster keys differ" if keys else "only the other side has a cluster key"
            raise RequestError(f"{problem}. {SAME_KEY}", 409)
        route = msgspec.json.decode(await _body(response), type=RankAddress)
    if route.protocol != m.PROTOCOL_VERSION:
        raise RequestError(m.describe_protocol_mismatch(decode=m.PROTOCOL_VERSION, prefill=route.protocol), 409)
    return Address(route.rank_ip, route.rank_port)


async def _credentials(
    client: aiohttp.ClientSession, address: Address, keys: tuple[bytes, ...], target: str
) -> dict[str, str]:
    if not keys:
        return {}
    async with client.get(f"http://{address}/challenge", allow_redirects=False) as response:
        if response.status == 204:
            raise RequestError(f"only this side has a cluster key. {SAME_KEY}", 409)
        challenge = (await _body(response)).decode()
    return {"Authorization": auth.authorization_header(keys, challenge, "GET", target)}


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200 or not 0 < (response.content_length or 0) < 4096:
        raise RequestError(f"GET {response.url.path} gave {response.status}, so that is not a bootstrap port", 502)
    return await response.read()
