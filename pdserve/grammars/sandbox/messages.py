"""What the HTTP process and the grammar sandbox send each other."""

import msgspec

from pdserve.grammars.vocabulary import Vocabulary

MAX_MEMORY = 1 << 30  # that one job may take


class SandboxSetup(msgspec.Struct):
    """The first message to the fork server."""

    backend: str
    vocabulary: Vocabulary


class CompileJob(msgspec.Struct):
    """One try at compiling a grammar. Its fork is killed after `cpu_seconds`."""

    spec_json: bytes
    any_whitespace: bool
    cpu_seconds: float
    is_slow: bool = False  # it has outlasted a quick try, so it runs at a low priority from the start
    drops_schemas: bool = False  # it has outlasted a slow try too, so its `best_effort` schemas are left out


class CompileResult(msgspec.Struct):
    """The backend's source for a grammar, or else the reason to refuse it."""

    source: bytes = b""
    slow_to_load: bool = False
    error: str | None = None
    relaxed: list[str] = []  # what was left out of `best_effort` schemas
