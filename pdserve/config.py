"""A worker's settings, as SGLang has them in `ServerArgs`. Each flag's name, default and help is defined only here.

To add a flag, add a field: `cli/flags.py` makes the command line of these, and `system/devices.py` resolves the
defaults that depend on the device. "The pool" is the memory of the KV cache and any recurrent state.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

Role = Literal["prefill", "decode", "colocated"]

API_KEY_VARIABLE = "PDSERVE_API_KEY"
DEFAULT_BOOTSTRAP_PORT = 8998
DEFAULT_POOL_FRACTION = 0.25

ONLINE_METHODS = ("int8", "int4", "fp8")
"""The values of --quantization that quantize a 16-bit checkpoint as it loads."""
FORMAT_NAMES = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "w8a8_int8", "w8a8_fp8"),
    *("mxfp4", "mxfp8", "fbgemm_fp8", "modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
)
"""Its other values, which are SGLang's names for the format that a checkpoint already has."""

SPECULATIVE_ALGORITHMS = ("auto", "none", "NGRAM", "STANDALONE", "EAGLE3", "NEXTN")


class Address(msgspec.Struct, frozen=True):
    """Where a server listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def flag(default: Any, kind: str | tuple[str, ...], help_text: str, *, scope: str = "model", on_gpu: Any = None) -> Any:
    """Declares a dataclass field that is also a command-line flag.

    `kind` names one of `PARSERS` in cli/flags.py, or lists the choices, or is "switch" for a flag with no value.
    `on_gpu` is the default on a GPU, where that differs. `scope` says which commands take a worker's flag:

    - "model": every worker, and `up`
    - "address": every worker
    - "transfer": prefill and decode workers, and `up`
    - "peer": prefill and decode workers
    """
    metadata = {"kind": kind, "help": help_text, "scope": scope, "on_gpu": on_gpu}
    return field(default=default, repr=kind != "key", metadata=metadata)


def flag_name(field_name: str) -> str:
    """A field's flag: `--page-size` for `page_size`."""
    return "--" + field_name.replace("_", "-")


@dataclass(frozen=True)
class WorkerConfig:
    """All the flags of one worker. Its limits on requests and tokens are those of one replica."""

    role: Role

    # The model and its device
    model: str = flag(None, "text", "a Hugging Face hub name, or a folder")
    revision: str | None = flag(None, "text", "the hub branch, tag or commit")
    json_model_override_args: str | None = flag(
        None, "json_text", "a JSON object with fields that replace those of config.json, such as rope_scaling"
    )
    model_impl: str = flag(
        "auto",
        ("auto", "pdserve", "transformers"),
        "whose layers run the model; auto is pdserve's own, or those of transformers for a family that it lacks",
    )
    # On a command line its default is auto, which is resolved before a config is made.
    device: str = flag("cpu", ("auto", "cuda", "npu", "cpu"), "where to compute; auto is cuda if there is a GPU")
    base_gpu_id: int = flag(0, "index", "the device of this node's first rank; further ranks take the next ones")
    load_format: str = flag("auto", ("auto", "dummy"), "dummy takes random weights, and needs only config.json")
    dtype: str = flag(
        "auto",
        ("auto", "bfloat16", "float16", "float32"),
        "of the weights; auto is the checkpoint's 16-bit type, or for a float32 one float16 if that has the range",
    )
    quantization: str | None = flag(
        None,
        ONLINE_METHODS + FORMAT_NAMES,
        "int8, int4 or fp8 quantizes a 16-bit checkpoint as it loads; the others name a checkpoint's own format "
        "(default: as the checkpoint is)",
    )

    # The KV cache
    kv_cache_dtype: str = flag(
        "auto", ("auto", "bfloat16", "float16", "float32", "fp8"), "of the pool; auto is the type of the weights"
    )
    page_size: int = flag(16, "few", "tokens in a page", on_gpu=64)
    max_total_tokens: int | None = flag(None, "count", "tokens in the pool (default: what its memory holds)")
    max_mamba_cache_size: int | None = flag(
        None,
        "count",
        "slots of recurrent state, snapshots included, which DP attention divides among the replicas "
        "(default: up to 4 for each running request)",
    )
    pool_memory_fraction: float | None = flag(
        None, "fraction", f"on a CPU, the most of free memory that the pool takes (default: {DEFAULT_POOL_FRACTION})"
    )
    commit_pool: bool = flag(False, "switch", "on a CPU, take the pool's memory at the start, and not at first use")
    mem_fraction_static: float | None = flag(
        None, "fraction", "the share of a GPU for weights and pool (default: all that steps do not need)"
    )

    # Batches
    chunked_prefill_size: int = flag(
        512, "count", "prompt tokens in one step; DP attention divides a given number among the replicas", on_gpu=8192
    )
    max_running_requests: int = flag(
        64, "many", "sequences in one step; DP attention divides a given number among the replicas", on_gpu=256
    )
    context_length: int | None = flag(None, "count", "prompt and answer together (default: the model's limit)")

    # Parallelism
    threads: int | None = flag(None, "few", "compute threads of each rank (default: its share of the physical cores)")
    tp_size: int = flag(1, "few", "ranks that split each layer")
    pp_size: int = flag(1, "few", "pipeline stages")
    dp_size: int = flag(1, "few", "replicas behind this one port")
    ep_size: int = flag(1, "few", "groups of the --tp-size ranks, each with its own experts")
    enable_dp_attention: bool = flag(
        False, "switch", "the replicas divide the --tp-size ranks for attention, and share them for experts"
    )

    # Kernels and scheduling
    attention_backend: str = flag(
        "auto",
        ("auto", "flashinfer", "triton", "cpu", "reference"),
        "the kernel set; cpu is tuned C++, reference is plain torch, and auto is the first that is installed",
    )
    disable_cuda_graph: bool = flag(False, "switch", "launch a decode step's kernels one by one")
    disable_overlap_schedule: bool = flag(False, "switch", "schedule a GPU's next step only when the last has ended")
    disable_radix_cache: bool = flag(False, "switch", "share no cached prefix between requests")
    num_reserved_decode_tokens: int = flag(64, "count", "tokens that admission leaves each sequence room to grow by")

    # Speculative decoding
    speculative_algorithm: str = flag(
        "none",
        SPECULATIVE_ALGORITHMS,
        "where draft tokens come from: earlier text, a smaller model, an EAGLE-3 head, or the checkpoint's own "
        "multi-token prediction layers; auto is NGRAM for a dense transformer on a CPU, and else none",
    )
    speculative_draft_model_path: str | None = flag(None, "text", "a hub name or folder with the draft model or head")
    speculative_draft_model_revision: str | None = flag(None, "text", "its hub branch, tag or commit")
    speculative_draft_model_quantization: str | None = flag(
        None, ONLINE_METHODS + FORMAT_NAMES, "as --quantization, for the draft model (default: as its checkpoint is)"
    )
    speculative_num_steps: int | None = flag(
        None, "few", "the most drafts that a sequence has at once, up to 15 (default: 15 for NGRAM, and otherwise 7)"
    )
    speculative_num_draft_tokens: int | None = flag(None, "few", "the same limit, counting the token before the drafts")
    disable_adaptive_speculation: bool = flag(False, "switch", "always draft that many, whether or not it pays")

    # The API
    served_model_name: str | None = flag(None, "text", "the model's name in answers (default: --model)")
    tokenizer_path: str | None = flag(None, "text", "a hub name or folder with the tokenizer (default: --model)")
    chat_template: str | None = flag(
        None,
        "file",
        "a Jinja template to replace the model's, or chatml, gemma-it, llama-2, mistral or vicuna_v1.1",
    )
    api_key: str | None = flag(None, "key", f"the bearer token that clients must send (default: {API_KEY_VARIABLE})")
    sampling_defaults: str = flag(
        "model", ("model", "openai"), "on the OpenAI routes; model reads them from generation_config.json"
    )
    random_seed: int | None = flag(None, "integer", "makes the seeds of requests that come without one repeatable")
    stream_interval: int = flag(1, "count", "tokens in a streamed event")
    incremental_streaming_output: bool = flag(False, "switch", "events of /generate hold only what is new")
    grammar_backend: str = flag(
        "llguidance", ("llguidance", "xgrammar", "outlines", "none"), "the library for structured output"
    )
    constrained_json_disable_any_whitespace: bool = flag(
        False, "switch", "JSON under a schema has one space after each comma and colon, and no other"
    )
    reasoning_parser: str = flag(
        "auto", "text", "the format of reasoning, which is returned apart; auto goes by the chat template, none is off"
    )
    tool_call_parser: str = flag("auto", "text", "the format of tool calls; auto goes by the chat template")

    # Timeouts and limits
    health_check_timeout: float = flag(20.0, "seconds", "seconds that /health_generate waits for its token")
    request_timeout: float = flag(1800.0, "seconds", "a request's deadline, in seconds from its arrival")
    heartbeat_timeout: float = flag(4.0, "seconds", "seconds of silence after which a peer counts as lost")
    watchdog_timeout: float = flag(120.0, "seconds", "seconds in one step after which a worker says that it is stuck")
    drain_timeout: float = flag(1800.0, "seconds", "seconds after which a drain gives up on the requests that are left")
    max_queued_requests: int = flag(
        8192, "count", "prompts that may wait, for each replica; further requests get a 429"
    )
    max_body_memory: int = flag(256, "many", "MiB for the bodies of the requests in flight; further ones get a 429")
    response_store_memory: int = flag(256, "mebibytes", "MiB for the stored responses of /v1/responses; 0 stores none")
    response_store_timeout: float = flag(3600.0, "seconds", "seconds after its last use that such a response is kept")

    # Logs and traces
    log_level: str = flag("info", "level", "debug, info, warning, error or critical")
    log_format: str = flag("text", ("text", "json"), "json writes each line of the log as one object")
    log_requests: bool = flag(False, "switch", "log a line for each request, with its id and where its time went")
    log_prompts: bool = flag(False, "switch", "log that line with the request's prompts")
    otlp_endpoint: str | None = flag(None, "url", "an OpenTelemetry collector that takes traces over HTTP")
    debug_dump_layers: str | None = flag(None, "folder", "save each layer's output there, for the first 1,000 steps")

    # KV transfer
    transfer_backend: str = flag(
        "auto",
        "text",
        "shm, cuda_ipc, tcp, mooncake, nixl, ascend, fake or another package's; auto is shm or cuda_ipc where a pair "
        "can share memory, else tcp",
        scope="transfer",
    )
    transfer_protocol: str | None = flag(
        None,
        "text",
        "rdma or tcp for mooncake and nixl (default: rdma if there is a device); sdma or device_rdma for ascend",
        scope="transfer",
    )
    ib_device: str | None = flag(
        None,
        "text",
        'RDMA devices: a list to share among the ranks, or JSON such as {"0": "mlx5_0"} (default: the nearest)',
        scope="transfer",
    )
    ib_traffic_class: int | None = flag(None, "byte", "of RDMA packets (default: the engine's)", scope="transfer")
    wire_dtype: str = flag(
        "auto",
        ("auto", "int8"),
        "how state crosses: as the narrower pool holds it, or in half the bytes and not exactly",
        scope="transfer",
    )
    verify_transfer: str = flag(
        "full", ("full", "sample", "off"), "checksum every layer, every eighth, or none", scope="transfer"
    )
    cluster_key_file: str | None = flag(
        None, "file", "holds the key that peers must have, or two (default: PDSERVE_CLUSTER_KEY)", scope="transfer"
    )

    # Addresses
    host: str = flag("127.0.0.1", "host", "the address to listen on", scope="address")
    port: int = flag(30000, "port", "the HTTP port", scope="address")
    allowed_hosts: tuple[str, ...] = flag(
        (), "hosts", "further names that a request's Host may have, such as a reverse proxy's", scope="address"
    )
    cors_allowed_origins: tuple[str, ...] = flag(
        (), "origins", "origins whose web pages may call the routes that generate", scope="address"
    )
    advertise_host: str | None = flag(
        None, "host", "the address that others reach this worker at (default: found from --host)", scope="address"
    )
    nnodes: int = flag(1, "few", "machines that this worker spans", scope="address")
    node_rank: int = flag(0, "index", "which of them this is; node 0 takes the requests", scope="address")
    dist_init_addr: Address | None = flag(None, "address", "where nodes meet, on node 0", scope="address")  # noqa: RUF009

    # Pairing with other workers
    bootstrap_port: int | None = flag(
        None, "port", f"where peers pair (default: {DEFAULT_BOOTSTRAP_PORT} on prefill, any on decode)", scope="peer"
    )
    peer_bootstrap_port: int = flag(
        DEFAULT_BOOTSTRAP_PORT, "port", "a prefill worker's --bootstrap-port, where a request gives none", scope="peer"
    )
    transfer_port: int = flag(0, "port", "where senders connect, plus 1 for each further rank; 0 is any", scope="peer")
    trust_network: bool = flag(
        False, "switch", "beyond loopback, let anyone act on the cluster without a cluster key", scope="peer"
    )
    lb_url: str | None = flag(None, "url", "a load balancer to register with", scope="peer")

    @property
    def name(self) -> str:
        """The worker's command and port, which begin each line of its log."""
        command = "serve" if self.role == "colocated" else self.role
        return f"{command} {self.port}"
