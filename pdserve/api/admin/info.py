"""The routes that describe a worker, in SGLang's old and new spellings."""

import dataclasses
import re
import time
from typing import Any

import msgspec
from fastapi import APIRouter

from pdserve import __version__
from pdserve.api.input.processor import InputProcessor, ServerState
from pdserve.ipc.messages import ReplicaLoad
from pdserve.parallel.topology import attention_replicas

SECRETS = ("api_key",)


def routes(worker: ServerState) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    @router.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [await model("")]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Any:
        """Any name means the one model."""
        service = worker.serving()
        about = {"id": service.model.name, "object": "model", "created": started, "owned_by": "pdserve"}
        return about | {"root": service.config.model, "max_model_len": service.limits.context_length}

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> Any:
        service = worker.serving()
        about = {name: service.model.config.get(name) for name in ("model_type", "architectures")}
        return _names(service) | about | {"is_generation": True, "preferred_sampling_params": None}

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> Any:
        service = worker.serving()
        config, limits = dataclasses.replace(service.config, role=worker.engine.role), service.limits
        style = service.model.style
        flags = {field.name: vars(config)[field.name] for field in dataclasses.fields(config)}
        shown = {
            "lb_url": config.lb_url and re.sub(r"//[^/]*@", "//", config.lb_url),
            "dist_init_addr": config.dist_init_addr and str(config.dist_init_addr),
            "bootstrap_port": worker.bootstrap_port,
            "context_length": limits.context_length,
            "max_total_tokens": limits.max_request_tokens,
            "max_running_requests": limits.max_running * attention_replicas(config),
            "tool_call_parser": style.tool_format,
            "reasoning_parser": style.reasoning_format if style.separates_reasoning else None,
            **msgspec.to_builtins(limits.hardware_info),
            # As SGLang spells them:
            "disaggregation_mode": "null" if config.role == "colocated" else config.role,
            "disaggregation_transfer_backend": config.transfer_backend,
            "disaggregation_bootstrap_port": worker.bootstrap_port,
            "load_balance_method": "follow_bootstrap_room" if config.role == "prefill" else "total_requests",
            "max_prefill_tokens": config.chunked_prefill_size,
            "max_total_num_tokens": limits.max_request_tokens,
        }
        states = [
            {
                "last_gen_throughput": throughput,
                "avg_spec_accept_length": None,
                "effective_max_running_requests_per_dp": limits.max_running,
                "memory_usage": {"token_capacity": limits.max_request_tokens},
            }
            for throughput in worker.engine.meter.throughputs
        ]
        public = {name: value for name, value in flags.items() if name not in SECRETS}
        return public | shown | _names(service) | {"version": __version__, "internal_states": states}

    @router.get("/get_load")
    async def get_load() -> Any:
        return [
            {
                "dp_rank": rank,
                "num_reqs": load.num_requests,
                "num_waiting_reqs": load.num_waiting,
                "num_tokens": _total(load),
            }
            for rank, load in enumerate(worker.engine.last_update.loads)
        ]

    @router.get("/v1/loads")
    async def loads() -> Any:
        most, ranks = worker.serving().limits.max_running, []
        for rank, load in enumerate(worker.engine.last_update.loads):
            used, capacity = load.count_tokens(lambda usage: usage.held), load.count_tokens(lambda usage: usage.pages)
            ranks.append(
                {
                    "dp_rank": rank,
                    "num_running_reqs": load.num_requests - load.num_waiting,
                    "num_waiting_reqs": load.num_waiting,
                    "num_used_tokens": used,
                    "num_total_tokens": _total(load),
                    "max_total_num_tokens": capacity,
                    "token_usage": used / max(1, capacity),
                    "gen_throughput": worker.engine.meter.throughputs[rank] if load.num_requests else 0.0,
                    "max_running_requests": most,
                }
            )
        sums = {"total_tokens": "num_total_tokens", "total_used_tokens": "num_used_tokens"}
        sums |= {"total_running_reqs": "num_running_reqs", "total_waiting_reqs": "num_waiting_reqs"}
        aggregate = {total: sum(rank[name] for rank in ranks) for total, name in sums.items()}
        return {"version": __version__, "dp_rank_count": len(ranks), "loads": ranks, "aggregate": aggregate}

    return router


def _names(service: InputProcessor) -> dict[str, Any]:
    model, tokenizer = service.config.model, service.config.tokenizer_path
    return {"model_path": model, "tokenizer_path": tokenizer or model, "served_model_name": service.model.name}


def _total(load: ReplicaLoad) -> int:
    return load.count_tokens(lambda usage: usage.held) + load.num_waiting_tokens
