"""The flags of `pdserve bench` that say which server it loads, and how hard."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pdserve.config import flag

BACKENDS = ("openai", "openai-chat", "sglang", "sglang-oai", "sglang-oai-chat")


@dataclass(frozen=True)
class BenchSettings:
    backend: str = flag(
        "openai", BACKENDS, "the route: /v1/completions, /v1/chat/completions or, for sglang, /generate"
    )
    base_url: str | None = flag(None, "url", "of the server, in place of --host and --port")
    host: str = flag("127.0.0.1", "host", "of the server")
    port: int = flag(8000, "port", "of the server")
    api_key: str | None = flag(None, "key", "the bearer token (default: PDSERVE_API_KEY)")
    cluster_key_file: str | None = flag(None, "file", "for a cluster that asks for its key to flush or profile")
    model: str | None = flag(None, "text", "as requests name it (default: the server's first)")
    tokenizer: str | None = flag(None, "text", "a hub name or folder (default: none, or the model for ShareGPT's text)")
    tokenize_prompt: bool = flag(False, "switch", "send token ids, not text")
    request_rate: float | None = flag(None, "rate", "requests a second (default: inf, or a trace's own)")
    max_concurrency: int | None = flag(None, "count", "the most requests that are open at once")
    slo_ttft_ms: float | None = flag(None, "factor", "for goodput, the limit on the time to the first token")
    slo_tpot_ms: float | None = flag(None, "factor", "for goodput, the limit on the mean time of each further token")
    sweep: bool = flag(False, "switch", "find the highest rate at which 90%% meet the limits")
    warmup_requests: int = flag(1, "index", "sent first, and not counted")
    request_timeout: float = flag(1800, "seconds", "after which a request counts as failed")
    disable_stream: bool = flag(False, "switch", "ask for whole answers")
    disable_ignore_eos: bool = flag(False, "switch", "let answers end before their length")
    extra_request_body: Mapping[str, Any] | None = flag(None, "json", "fields to add to each body, as a JSON object")
    flush_cache: bool = flag(False, "switch", "empty the server's cache before each run, and leave prompts unsalted")
    profile: bool = flag(False, "switch", "have the worker write a torch trace of the run")
    pd_separated: bool = flag(False, "switch", "with --profile, the server is a balancer")
    profile_prefill_url: str | None = flag(None, "url", "with --profile, a prefill worker to trace")
    profile_decode_url: str | None = flag(None, "url", "with --profile, a decode worker to trace")
    output_file: str | None = flag(None, "file", "save every request's times as JSON")
    label: str | None = flag(None, "text", "what comparisons call this file (default: its name)")

    @property
    def profiled(self) -> list[str]:
        """The URLs of the workers to trace, where those are not the server itself."""
        return [url for url in (self.profile_prefill_url, self.profile_decode_url) if url]
