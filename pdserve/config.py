"""A worker's settings. Each flag's name, default and help text is defined here and nowhere else."""

from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["prefill", "decode", "colocated"]

DEFAULT_BOOTSTRAP_PORT = 8998
DEFAULT_POOL_FRACTION = 0.25


def flag(default: Any, kind: str | tuple[str, ...], text: str, *, scope: str = "model") -> Any:
    """`kind` names a parser in cli/flags.py, or lists the choices.

    `scope` says who takes the flag: every worker and `up` (model), every worker (address), prefill and
    decode workers and `up` (transfer), or prefill and decode workers alone (peer).
    """
    return field(default=default, metadata={"kind": kind, "help": text, "scope": scope})


@dataclass(frozen=True)
class WorkerConfig:
    role: Role
    model: str = flag(None, "text", "a Hugging Face hub name, or a folder")
    revision: str | None = flag(None, "text", "the hub branch, tag or commit")
    dtype: str = flag(
        "auto",
        ("auto", "bfloat16", "float16", "float32"),
        "of the weights; auto is the checkpoint's 16-bit type, and float16 for a float32 checkpoint",
    )
    page_size: int = flag(16, "few", "tokens in a page")
    max_total_tokens: int | None = flag(None, "count", "tokens in the pool (default: from --pool-memory-fraction)")
    pool_memory_fraction: float | None = flag(
        None, "fraction", f"the most of free memory that the pool takes (default: {DEFAULT_POOL_FRACTION})"
    )
    chunked_prefill_size: int = flag(512, "count", "prompt tokens in one step")
    max_running_requests: int = flag(64, "few", "sequences in one step")
    context_length: int | None = flag(None, "count", "prompt and answer together (default: the model's limit)")
    threads: int | None = flag(None, "few", "compute threads (default: one for each physical core)")
    attention_backend: str = flag(
        "auto", ("auto", "cpu", "reference"), "the kernel set: tuned C++, plain torch, or the first that works"
    )
    request_timeout: float = flag(1800.0, "seconds", "a request's deadline, in seconds from its arrival")
    heartbeat_timeout: float = flag(4.0, "seconds", "seconds of silence after which a peer counts as lost")
    transfer_backend: str = flag(
        "auto", "text", "shm, tcp or fake; auto is shm where a pair can share memory, else tcp", scope="transfer"
    )
    host: str = flag("127.0.0.1", "host", "the address to listen on", scope="address")
    port: int = flag(30000, "port", "the HTTP port", scope="address")
    advertise_host: str | None = flag(
        None, "host", "the address that others reach this worker at (default: found from --host)", scope="address"
    )
    bootstrap_port: int | None = flag(
        None, "port", f"where peers pair (default: {DEFAULT_BOOTSTRAP_PORT} on prefill, any on decode)", scope="peer"
    )
    transfer_port: int = flag(0, "port", "where the tcp backend receives; 0 is any free port", scope="peer")
    lb_url: str | None = flag(None, "url", "a load balancer to register with", scope="peer")

    @property
    def name(self) -> str:
        return f"{'serve' if self.role == 'colocated' else self.role} {self.port}"
