"""Step times and pools for GPUs that are not at hand, from a model's config and their published figures."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pdserve.config import WorkerConfig
from pdserve.engine.pool_sizing import context_length, fit_pool, longest_request
from pdserve.errors import StartupError
from pdserve.kernels.reference import ReferenceKernels
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.loading import size_estimate
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.loader import build_decoder, pool_type
from pdserve.parallel.group import shard_range
from pdserve.parallel.parallel_state import ParallelState
from pdserve.planner.costs import CostModel
from pdserve.planner.gpus import NODE_GPUS, GpuSpec
from pdserve.planner.profile import HardwareProfile, LinkProfile, WorkerProfile, non_default_flags
from pdserve.state.layout import ITEM_BYTES, StateLayout, can_shard_heads, components_of
from pdserve.system import machine

log = logging.getLogger(__name__)

# These are assumptions, and none has been measured.
OF_ARITHMETIC, OF_ATTENTION, OF_BANDWIDTH = 0.65, 0.5, 0.8  # the share of a published figure that kernels reach
LAYER_SECONDS = 30e-6  # between a layer's kernels
REDUCE_SECONDS = 10e-6  # for a sum over ranks, however small
DRAW_SECONDS, REQUEST_SECONDS = 5e-6, 3e-3
LINK = LinkProfile("assumed", 50e9, 20e-6)  # 400 Gbit/s for each GPU
FOR_STEPS = 0.12  # of a GPU's memory
LEAST_POOL = 0.05  # of it
NOWHERE = torch.device("meta")


@dataclass
class _Counted(DummyCheckpoint):
    """Counts the parameters that a model reads."""

    sizes: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__(NOWHERE)

    def read(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        self.sizes[name] = torch.Size(shape).numel()
        return super().read(name, shape, *own)


class GpuEstimator:
    def __init__(self, config: WorkerConfig, model: dict[str, Any], gpu: GpuSpec) -> None:
        self._config, self._gpu, counted = config, gpu, _Counted()
        kernels = ReferenceKernels(device=NOWHERE)
        decoder = build_decoder(model, WeightLoader(counted, kernels, torch.bfloat16, ParallelState(), lambda _: None))
        self.context = context_length(config, decoder.max_positions)
        self._layers, self._hidden, self._head = (
            len(decoder.layers),
            decoder.hidden_size,
            decoder.hidden_size * decoder.vocab_size,
        )
        self._components, self._heads = (
            components_of(decoder.state_specs()),
            model.get("n_head") or model["num_attention_heads"],
        )
        self._width = 4 if config.dtype == "float32" else 2
        self._all = sum(counted.sizes.values())
        self._experts = sum(size for name, size in counted.sizes.items() if size_estimate.EXPERT.search(name))
        self._dense = (
            sum(size for name, size in counted.sizes.items() if size_estimate.LAYER.search(name)) - self._experts
        )
        experts = next(filter(None, map(model.get, ("n_routed_experts", "num_local_experts", "num_experts"))), 1)
        self._chosen = min(1.0, (model.get("num_experts_per_tok") or 1) / experts)  # by a token

    def profile(self, hardware: str, counts: list[int] | None) -> HardwareProfile:
        pool = self._config.max_total_tokens
        return HardwareProfile(
            model=self._config.model,
            estimate=True,
            hardware=hardware,
            device="cuda",
            context=self.context,
            flags=non_default_flags("cuda", vars(self._config)) | ({"max_total_tokens": pool} if pool else {}),
            sizes=self._sizes(counts),
            links=[LINK],
        )

    def _sizes(self, counts: list[int] | None) -> list[WorkerProfile]:
        """By default those within a node, or else the two smallest beyond it."""
        if counts is None:
            within = self._fitting([2**power for power in range(NODE_GPUS.bit_length())])
            found = within or self._fitting([NODE_GPUS * nodes for nodes in range(2, 17)])[:2]
        elif len(found := self._fitting(counts)) < len(counts) and found:
            left = set(counts) - {size.devices for size in found}
            log.warning(
                "the model does not fit or divide on these numbers of GPUs: %s", ", ".join(map(str, sorted(left)))
            )
        if not found:
            weights = machine.format_bytes(self._all * self._width)
            raise StartupError(f"the model, with {weights} of weights, does not fit or divide on any of these --sizes")
        return found

    def _fitting(self, counts: list[int]) -> list[WorkerProfile]:
        return [size for count in counts if (size := self._size(count)) is not None]

    def _size(self, count: int) -> WorkerProfile | None:
        """Tensor parallel within a node, and a pipeline across nodes."""
        config, memory, tp = self._config, self._gpu.memory_gb * 1e9, min(count, NODE_GPUS)
        free = memory * (config.mem_fraction_static or 1 - FOR_STEPS) - self._all * self._width / count
        divides = self._heads % tp == 0 and all(can_shard_heads(each.state.heads, tp) for each in self._components)
        if free < LEAST_POOL * memory or count % tp or not divides or (stages := count // tp) > self._layers:
            return None
        firsts = tuple(shard_range(self._layers, stage, stages).start for stage in range(stages))
        weight_type = "bfloat16" if config.dtype == "auto" else config.dtype  # only its size matters here
        pool_dtype = pool_type(weight_type, config.kv_cache_dtype)
        empty = StateLayout(self._components, pool_dtype, config.page_size, (0, 0, 0), tp, firsts)
        ahead = config.chunked_prefill_size * max(2, stages)
        layout = fit_pool(config, empty, self.context, ahead, int(free))
        chunk = min(config.chunked_prefill_size, longest_request(layout, self.context, ahead))
        running = min(config.max_running_requests, *(layout.pages[arena] for arena in layout.cache_groups))
        return WorkerProfile(
            layout, None, chunk, running, self._all * self._width, self._costs(layout, chunk + running)
        )

    def _costs(self, layout: StateLayout, most: int) -> CostModel:
        gpu, tp = self._gpu, layout.tp_size
        arithmetic, bandwidth = gpu.tflops * 1e12 * tp, gpu.memory_gbs * 1e9 * OF_BANDWIDTH

        def weights(tokens: int) -> float:
            touched = self._dense + self._head + self._experts * (1 - (1 - self._chosen) ** tokens)
            reading = touched * self._width / tp / bandwidth
            computing = 2 * tokens * (self._dense + self._experts * self._chosen) / (arithmetic * OF_ARITHMETIC)
            ring = 2 * (tp - 1) / tp * tokens * self._hidden * 4 / (gpu.peer_gbs * 1e9 * OF_BANDWIDTH)
            return max(reading, computing) + self._layers * (LAYER_SECONDS + 2 * (ring + REDUCE_SECONDS) * (tp > 1))

        per_key = per_pair = per_draw = 0.0
        for component in self._components:
            state, layers = component.state, len(component.layers)
            numbers = layers * max(1, state.heads // tp) * state.sides * state.dim  # on a rank
            if state.recurrent:
                per_draw += 2 * numbers * ITEM_BYTES["float32"] / bandwidth
            else:
                per_key += numbers * ITEM_BYTES[layout.dtype] / bandwidth
                per_pair += layers * self._heads * 4 * state.dim / (arithmetic * OF_ATTENTION)
        tokens = [2**power for power in range(most.bit_length() + 1)]
        return CostModel(
            tokens, list(map(weights, tokens)), per_draw + DRAW_SECONDS, per_key, per_pair, REQUEST_SECONDS
        )
