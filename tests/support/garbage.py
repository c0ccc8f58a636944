"""Messages with one thing wrong."""

import msgspec

ODD = [
    None,
    True,
    -1,
    0,
    1,
    15,
    2**31,
    2**63 - 1,
    2**64 - 1,
    -(2**63),
    1.5,
    float("nan"),
    "",
    "int8",
    b"",
    [],
    [-1],
    {},
]


def mutated(value, rng):
    """One part of it, at any depth, replaced or removed."""
    if isinstance(value, int | float) and rng.random() < 0.7:
        return rng.choice([odd for odd in ODD if type(odd) is type(value)] or ODD)
    if not isinstance(value, dict | list | tuple) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    value = dict(value) if isinstance(value, dict) else list(value)
    places = list(value) if isinstance(value, dict) else range(len(value))
    # Numbers and nested parts are what a parser lets through, so they are chosen most.
    weights = [{int: 4, float: 4, list: 6, tuple: 6, dict: 2}.get(type(value[place]), 1) for place in places]
    (place,) = rng.choices(places, weights)
    if rng.random() < 0.1:
        del value[place]
    else:
        value[place] = mutated(value[place], rng)
    return value


def garbled(message, rng):
    if rng.random() < 0.85:
        return msgspec.Raw(msgspec.msgpack.encode(mutated(msgspec.to_builtins(message, builtin_types=[bytes]), rng)))
    raw = bytearray(msgspec.msgpack.encode(message))
    raw[rng.randrange(len(raw))] = rng.randrange(256)
    return msgspec.Raw(bytes(raw[: rng.choice([None, len(raw) // 2])]))
