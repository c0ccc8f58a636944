"""A model in which one stale, missing or late write changes the answer.

A cell's state is a hash of the tokens up to it, plus the error in all that its step read. The next token is
a hash of the newest state. Python hashes tuples of integers alike in every process.
"""

from pdserve.state.layout import CacheGroup, Component, StateSpec

VOCAB = 50

FULL, WINDOW, RECURRENT = (StateSpec("", 1, 1, 1, **kind) for kind in ({}, {"window": 7}, {"recurrent": True}))
KINDS = [[FULL], [FULL], [FULL, WINDOW], [WINDOW], [FULL, RECURRENT], [FULL, WINDOW, RECURRENT]]


def components(kind):
    return tuple(Component(state, (0, 1)) for state in kind)


def states(cache_group, tokens, start, stop, error=0):
    """Of the tokens from `start` to `stop`. Recurrent state is one cell, which starts at zero."""
    tokens = tuple(tokens)
    ends = [stop] if cache_group is CacheGroup.RECURRENT else range(start + 1, stop + 1)
    return [end and hash((tokens[:end], cache_group.value)) + error for end in ends]


def next_token(tokens, error, seed, choice):
    return hash((*tokens, error, seed, choice)) % VOCAB


def expected(request, choice, count):
    tokens = list(request.prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, 0, request.seed, choice))
    return tokens[len(request.prompt) :]


def convert(state):
    """Between a pool's form and the wire's. Pages that are verified twice, or never, hold the wrong one."""
    return [~value for value in state]
