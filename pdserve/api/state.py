"""`ServerState`: all that a worker's routes share."""

from dataclasses import dataclass, field

from pdserve.api.engine_client import EngineClient
from pdserve.api.failover.migration import MigrationLimiter
from pdserve.api.input.processor import InputProcessor, PromptState
from pdserve.api.output.collector import ResponseMemoryBudget
from pdserve.api.output.request_stats import WorkerTelemetry
from pdserve.config import WorkerConfig
from pdserve.errors import RequestError


@dataclass(kw_only=True)
class ServerState:
    """The long-lived objects of the HTTP process. There is one, from before the model has loaded."""

    config: WorkerConfig
    engine: EngineClient
    telemetry: WorkerTelemetry
    memory_budget: ResponseMemoryBudget
    bootstrap_port: int | None
    processor: InputProcessor | None = None  # once the tokenizer and the model have loaded
    migration_limiter: MigrationLimiter = field(default_factory=MigrationLimiter)
    running_prompts: dict[int, PromptState] = field(default_factory=dict)  # by the id of their engine request
    num_open_responses: int = 0

    def require_loaded(self) -> InputProcessor:
        """The input processor. Raises if the worker is still starting, or if this node of it takes no requests."""
        if self.config.node_rank:
            raise RequestError(
                f"this is node {self.config.node_rank} of its worker, and only node 0 takes requests", 421
            )
        if self.processor is None:
            raise RequestError(f"the {self.config.role} worker is starting", 503)
        return self.processor
