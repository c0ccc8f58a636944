"""The routes that describe a worker, in SGLang's old and new spellings."""

import dataclasses
import re
import time
from typing import Any

import msgspec
from fastapi import APIRouter

from pdserve import __version__
from pdserve.api.acceptance import AcceptanceTotals
from pdserve.api.state import ServerState
from pdserve.ipc.messages import ReplicaLoad
from pdserve.models.loading.model_impl import FINGERPRINT_KEY
from pdserve.system.topology import attention_replicas

SECRETS = ("api_key",)


def routes(state: ServerState) -> APIRouter:
    router = APIRouter()
    engine = state.engine
    start_time = int(time.time())

    @router.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [await model("")]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Any:
        """Any name means the one model."""
        return {
            "id": state.require_loaded().model.name,
            "object": "model",
            "created": start_time,
            "owned_by": "pdserve",
            "root": state.config.model,
            "max_model_len": engine.info.context_length,
        }

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> Any:
        model_config = state.require_loaded().model.config
        return {
            **_model_names(state),
            "model_type": model_config.get("model_type"),
            "architectures": model_config.get("architectures"),
            "is_generation": True,
            "preferred_sampling_params": None,
        }

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> Any:
        return _server_info(state)

    @router.get("/get_load")
    async def get_load() -> Any:
        return [
            {
                "dp_rank": rank,
                "num_reqs": load.num_requests,
                "num_waiting_reqs": load.num_waiting,
                "num_tokens": _total_tokens(load),
            }
            for rank, load in enumerate(engine.last_update.loads)
        ]

    @router.get("/v1/loads")
    async def loads() -> Any:
        state.require_loaded()
        ranks = [_replica_load(state, rank, load) for rank, load in enumerate(engine.last_update.loads)]
        aggregate = {
            "total_tokens": sum(rank["num_total_tokens"] for rank in ranks),
            "total_used_tokens": sum(rank["num_used_tokens"] for rank in ranks),
            "total_running_reqs": sum(rank["num_running_reqs"] for rank in ranks),
            "total_waiting_reqs": sum(rank["num_waiting_reqs"] for rank in ranks),
        }
        return {"version": __version__, "dp_rank_count": len(ranks), "loads": ranks, "aggregate": aggregate}

    return router


def _server_info(state: ServerState) -> dict[str, Any]:
    """The worker's flags bar its secrets, with the value that it chose for each that was left open."""
    output_format = state.require_loaded().model.output_format
    engine_info = state.engine.info
    config = dataclasses.replace(state.config, role=state.engine.role)
    flags = {field.name: vars(config)[field.name] for field in dataclasses.fields(config) if field.name not in SECRETS}
    max_drafts = engine_info.max_drafts
    algorithm = "NGRAM" if config.speculative_algorithm == "auto" else config.speculative_algorithm
    internal_states = [
        {
            "last_gen_throughput": throughput,
            "avg_spec_accept_length": AcceptanceTotals.of([load]).accept_length if max_drafts else None,
            "drafter_passes": load.counts.get("drafter_passes", 0),
            "drafter_seconds": load.counts.get("drafter_microseconds", 0) / 1e6,
            "effective_max_running_requests_per_dp": engine_info.max_running,
            "memory_usage": {"token_capacity": engine_info.max_request_tokens},
        }
        for throughput, load in zip(state.engine.meter.throughputs, state.engine.last_update.loads, strict=True)
    ]
    return {
        **flags,
        "lb_url": config.lb_url and re.sub(r"//[^/]*@", "//", config.lb_url),  # without any password
        "dist_init_addr": config.dist_init_addr and str(config.dist_init_addr),
        "bootstrap_port": state.bootstrap_port,
        "model_impl": engine_info.fingerprint.get(FINGERPRINT_KEY),
        "context_length": engine_info.context_length,
        "max_total_tokens": engine_info.max_request_tokens,
        "max_running_requests": engine_info.max_running * attention_replicas(config),
        "tool_call_parser": output_format.tool_format,
        "reasoning_parser": output_format.reasoning_format if output_format.separates_reasoning else None,
        "speculative_algorithm": algorithm if max_drafts else None,
        "speculative_num_steps": max_drafts or None,
        "speculative_num_draft_tokens": max_drafts + 1 if max_drafts else None,
        **msgspec.to_builtins(engine_info.hardware_info),
        # As SGLang spells them:
        "speculative_eagle_topk": 1 if max_drafts else None,
        "disaggregation_mode": "null" if config.role == "colocated" else config.role,
        "disaggregation_transfer_backend": config.transfer_backend,
        "disaggregation_bootstrap_port": state.bootstrap_port,
        "load_balance_method": "follow_bootstrap_room" if config.role == "prefill" else "total_requests",
        "max_prefill_tokens": config.chunked_prefill_size,
        "max_total_num_tokens": engine_info.max_request_tokens,
        **_model_names(state),
        "version": __version__,
        "internal_states": internal_states,
    }


def _model_names(state: ServerState) -> dict[str, Any]:
    config = state.config
    return {
        "model_path": config.model,
        "tokenizer_path": config.tokenizer_path or config.model,
        "served_model_name": state.require_loaded().model.name,
    }


def _replica_load(state: ServerState, rank: int, load: ReplicaLoad) -> dict[str, Any]:
    """One entry of /v1/loads."""
    used_tokens = load.count_tokens(lambda usage: usage.held)
    capacity = load.count_tokens(lambda usage: usage.pages)
    return {
        "dp_rank": rank,
        "num_running_reqs": load.num_requests - load.num_waiting,
        "num_waiting_reqs": load.num_waiting,
        "num_used_tokens": used_tokens,
        "num_total_tokens": _total_tokens(load),
        "max_total_num_tokens": capacity,
        "token_usage": used_tokens / max(1, capacity),
        "gen_throughput": state.engine.meter.throughputs[rank] if load.num_requests else 0.0,
        "max_running_requests": state.engine.info.max_running,
    }


def _total_tokens(load: ReplicaLoad) -> int:
    """The tokens in the KV cache of running requests, and those of the prompts that wait."""
    return load.count_tokens(lambda usage: usage.held) + load.num_waiting_tokens
