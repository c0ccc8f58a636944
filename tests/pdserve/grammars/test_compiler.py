import asyncio
import contextlib
import sys

import psutil
import pytest

from pdserve.errors import RequestError, StartupError
from pdserve.grammars.backends import check_backend
from pdserve.grammars.frontend.formats import MAX_GRAMMAR_BYTES, ebnf, json_object, json_schema, regex
from pdserve.grammars.sandbox import compiler as limits
from pdserve.grammars.sandbox.compiler import GrammarCompiler
from tests.support.grammars import VOCABULARY, accepts
from tests.support.needs import cases


def endless(name="a"):
    """It has 2 ** 40 combinations."""
    pairs = [[{"properties": {f"{name}{at}{side}": {}}} for side in "lr"] for at in range(40)]
    return json_schema({"allOf": [{"anyOf": pair} for pair in pairs]})


def run(scenario, backend="llguidance", any_whitespace=True):
    async def main():
        with contextlib.closing(GrammarCompiler(backend, VOCABULARY, any_whitespace=any_whitespace)) as compiler:
            return await scenario(compiler)

    return asyncio.run(main())


def processes(recursive=False):
    found = []
    for child in psutil.Process().children(recursive):
        with contextlib.suppress(psutil.Error):
            found += [child] * ("pdserve.grammars.sandbox.fork_server" in child.cmdline())
    return found


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("backend", cases("llguidance", rest=["xgrammar", "outlines"]))
def test_what_it_compiles_loads_in_another_process(request, backend):
    library = request.getfixturevalue(backend)

    async def scenario(compiler):
        assert not processes()
        grammar = await compiler.compile(json_object())
        with pytest.raises(RequestError, match="regex is invalid") as caught:
            await compiler.compile(regex("("))
        assert caught.value.failure.status == 400
        return grammar

    assert accepts(library.backend.load(run(scenario, backend).source), '{"a": 1}')
    assert not processes()


def test_the_key_follows_the_format_and_the_whitespace_switch():
    async def scenario(compiler):
        return [(await compiler.compile(format)).key for format in (json_object(), json_object(), regex("a"))]

    first, again, other = run(scenario)
    assert first == again == run(scenario)[0]
    assert first not in (other, run(scenario, any_whitespace=False)[0])


def test_requests_share_a_compile_that_outlives_the_first_of_them():
    async def scenario(compiler):
        first, second, third = (asyncio.create_task(compiler.compile(json_object())) for _ in range(3))
        await asyncio.sleep(0)
        first.cancel()
        assert (await second).source is (await third).source

    run(scenario)


def test_the_cache_keeps_the_grammars_used_last(monkeypatch):
    monkeypatch.setattr(limits, "CACHE_ENTRIES", 2)

    async def scenario(compiler):
        a, b, _, _, a_again, b_again = [(await compiler.compile(regex(letter))).source for letter in "abacab"]
        assert a_again is a
        assert b_again is not b

    run(scenario)


def test_costly_grammars_hold_up_no_cheap_one_and_stop_when_nobody_waits():
    async def scenario(compiler):
        costly = [asyncio.create_task(compiler.compile(endless(name))) for name in "abcde"]
        await until(lambda: len(processes(recursive=True)) > 1)
        await compiler.compile(json_object())
        assert not any(task.done() for task in costly)
        for task in costly:
            task.cancel()
        await until(lambda: len(processes(recursive=True)) == 1)

    run(scenario)


def test_a_grammar_past_a_limit_is_refused_and_harms_no_other(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.6)
    nested = {}
    for _ in range(400):
        nested = {"items": nested}
    links = "".join(f'A{at}: "x" A{at + 1}\n' for at in range(20_000))
    refusals = [
        (endless(), "CPU time"),
        (json_schema(nested), "too deeply"),
        (ebnf(f'start: A0\n{links}A20000: "y"'), "too deep"),  # it overflows the library's stack
        (json_schema({"const": "a" * MAX_GRAMMAR_BYTES}), "larger than the limit"),
    ]

    async def scenario(compiler):
        for format, cause in refusals:
            with pytest.raises(RequestError, match=cause) as caught:
                await compiler.compile(format)
            assert caught.value.failure.status == 400
        await compiler.compile(json_object())

    run(scenario)


def test_a_fork_server_that_dies_is_replaced():
    async def scenario(compiler):
        await compiler.compile(regex("a"))
        processes()[0].kill()
        await asyncio.gather(*(compiler.compile(regex(letter)) for letter in "bcd"))

    run(scenario)


@pytest.mark.parametrize(("backend", "module"), [("xgrammar", "xgrammar"), ("outlines", "outlines_core")])
def test_a_missing_backend_names_its_extra(monkeypatch, backend, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StartupError, match=rf"pdserve\[{backend}\]"):
        check_backend(backend)
