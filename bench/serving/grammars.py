"""What a grammar costs its own streams, and what a bad neighbour costs another's, against plain decoding."""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from bench.harness.serving import SMOL, serving

BATCH, TOKENS = 16, 128
PROMPT = "Here are some people, as JSON, and what each of them said:\n"

Neighbour = Callable[["StreamingClient"], Awaitable[None]]


def people(least: int, **length: int) -> str:
    """A schema that no answer gets to the end of, so that all are equally long."""
    text = {"type": "string", **length}
    fields = {"name": text, "age": {"type": "integer"}, "said": text, "member": {"type": "boolean"}}
    person = {"type": "object", "properties": fields, "required": list(fields)}
    return json.dumps({"type": "array", "items": person, "minItems": least})


CALL = {"begin": "<call>", "schema": {"type": "object"}, "end": "</call>"}
GRAMMARS: dict[str, Callable[[int], dict[str, Any]]] = {
    "One JSON schema": lambda _: {"json_schema": people(20)},
    "The same, with a `maxLength` on its strings": lambda _: {"json_schema": people(20, maxLength=200)},
    "Such a schema for each": lambda index: {"json_schema": people(20 + index, maxLength=200)},
    "Free text that may call a tool": lambda _: {"structural_tag": {"structures": [CALL], "triggers": ["<call>"]}},
}


class StreamingClient:
    def __init__(self, session: aiohttp.ClientSession, context: int) -> None:
        self.session, self.context, self.serial = session, context, itertools.count()

    async def gaps(self, seed: int, **grammar: Any) -> list[float]:
        """Between the events of one sampled answer."""
        endless = {"min_tokens": TOKENS} if grammar else {"ignore_eos": True}  # the cheapest way for each
        body = {"prompt": PROMPT, "max_tokens": TOKENS, "seed": seed, "stream": True} | endless | grammar
        async with self.session.post("/v1/completions", json=body, raise_for_status=True) as response:
            times = [time.perf_counter() async for line in response.content if line.startswith(b'data: {"id"')]
        if len(times) != TOKENS:
            raise RuntimeError(f"an answer had {len(times)} tokens")
        return [later - earlier for earlier, later in itertools.pairwise(times)]

    async def speed(self, grammar: Callable[[int], dict[str, Any]], seed: int) -> float:
        answers = await asyncio.gather(*(self.gaps(seed * BATCH + index, **grammar(index)) for index in range(BATCH)))
        return sum(len(gaps) / sum(gaps) for gaps in answers)

    async def beside(self, neighbour: Neighbour) -> list[float]:
        async def each_second() -> None:
            while True:
                await asyncio.gather(neighbour(self), asyncio.sleep(1))

        disturbing = asyncio.create_task(each_second())
        gaps = await self.gaps(0)
        disturbing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await disturbing
        return gaps

    async def send(self, body: dict[str, Any], status: int) -> None:
        async with self.session.post("/generate", json=body) as response:
            if response.status != status:
                raise RuntimeError(f"a neighbour got {response.status}: {await response.text()}")


async def nobody(client: StreamingClient) -> None:
    pass


async def long_text(client: StreamingClient) -> None:
    await client.send({"text": " word" * (10 * client.context)}, 400)


async def long_ids(client: StreamingClient) -> None:
    await client.send({"input_ids": [1000] * (10 * client.context)}, 400)


async def costly_to_compile(client: StreamingClient) -> None:
    """A new one each time, since grammars are cached. It asks for no token, so only the grammar costs."""
    names = [f"{next(client.serial)} of many names" for _ in range(20_000)]
    await client.send({"text": "a", "sampling_params": {"json_schema": {"enum": names}, "max_new_tokens": 0}}, 200)


async def decoding(client: StreamingClient, *, reads: bool = True, **grammar: Any) -> None:
    settings = {"max_new_tokens": 4 * TOKENS, "min_new_tokens": 4 * TOKENS} | grammar
    body = {"text": PROMPT, "sampling_params": settings, "stream": True, "return_logprob": True, "top_logprobs_num": 20}
    async with client.session.post("/generate", json=body, raise_for_status=True) as response:
        if not reads:
            await asyncio.Event().wait()
        async for _ in response.content.iter_any():
            pass


AMBIGUOUS = 'root ::= part part part "."\npart ::= part part | [a-z ]'
NEIGHBOURS: dict[str, tuple[Neighbour, Neighbour]] = {  # and the harmless one that each is set against
    "A text of ten times the context, each second": (long_text, nobody),
    "The same as token ids": (long_ids, nobody),
    "A new enum of 20,000 strings, each second": (costly_to_compile, nobody),
    "An ambiguous grammar, against none": (lambda client: decoding(client, ebnf=AMBIGUOUS), decoding),
    "A stream that is not read, against one that is": (lambda client: decoding(client, reads=False), decoding),
}


def quartiles(ratios: list[float]) -> str:
    """The median, and the middle half."""
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


async def measure(url: str, rounds: int) -> None:
    async with aiohttp.ClientSession(url) as session:
        async with session.get("/v1/models") as response:
            client = StreamingClient(session, (await response.json())["data"][0]["max_model_len"])
        print(f"| Grammar | Decode speed at batch {BATCH} / without it | Tokens a second without |\n|---|---|---|")
        for name, grammar in GRAMMARS.items():
            await client.speed(grammar, rounds)
            pairs = [(await client.speed(grammar, at), await client.speed(lambda _: {}, at)) for at in range(rounds)]
            plain = statistics.median(without for _, without in pairs)
            print(
                f"| {name} | {quartiles([guided / without for guided, without in pairs])} | {plain:.0f} |", flush=True
            )
        print("\n| Neighbour | A stream's speed / without it | Longest gap in ms, with and without |\n|---|---|---|")
        for name, both in NEIGHBOURS.items():
            runs = [[await client.beside(neighbour) for neighbour in both] for _ in range(rounds)]
            longest = (f"{statistics.median(map(max, side)) * 1000:.0f}" for side in zip(*runs, strict=True))
            ratios = [sum(calm) / sum(disturbed) for disturbed, calm in runs]
            print(f"| {name} | {quartiles(ratios)} | {', '.join(longest)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--command", choices=["up", "serve"], default="up")
    parser.add_argument("--grammar-backend", choices=["llguidance", "xgrammar", "outlines"], default="llguidance")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    flags = [f"--model={arguments.model}", f"--grammar-backend={arguments.grammar_backend}"]
    with serving(arguments.command, *flags) as url:
        asyncio.run(measure(url, arguments.rounds))


if __name__ == "__main__":
    main()
