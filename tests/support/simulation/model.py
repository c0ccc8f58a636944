"""A model in which one stale, missing or late write changes the answer.

A slot's state is a hash of the tokens up to it, and the next token is a hash of all the slots that a
sequence's pages hold. Python hashes tuples of integers alike in every process.
"""

VOCAB = 50


def states(tokens, start, stop):
    tokens = tuple(tokens)
    return [hash(tokens[:end]) for end in range(start + 1, stop + 1)]


def next_token(state, seed, choice):
    return hash((*state, seed, choice)) % VOCAB


def expected(request, choice, count):
    tokens, state = list(request.prompt), []
    for _ in range(count):
        state += states(tokens, len(state), len(tokens))
        tokens.append(next_token(state, request.seed, choice))
    return tokens[len(request.prompt) :]


def convert(state):
    """Between a pool's form and the wire's. Pages that are verified twice, or never, hold the wrong one."""
    return [~value for value in state]
