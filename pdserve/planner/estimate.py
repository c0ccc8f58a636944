"""Step times and pools for GPUs that are not at hand, from a model's config and their published figures."""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from pdserve.config import WorkerConfig
from pdserve.engine.pool_sizing import context_length, fit_pool, longest_request
from pdserve.errors import StartupError
from pdserve.kernels.quantized import QuantScheme, ValueType
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder
from pdserve.layers.model import find_parts
from pdserve.models.drafters.files import locate_draft_files
from pdserve.models.loader import build_on_meta, pool_type
from pdserve.models.loading.config import read_config
from pdserve.models.loading.model_impl import resolve_model_impl
from pdserve.models.loading.stages import pipeline_stages
from pdserve.parallel.group import ParallelGroup
from pdserve.parallel.parallel_state import ParallelState
from pdserve.planner.costs import CostModel, is_attended, numbers_on_rank
from pdserve.planner.drafter_shards import DrafterShard, build_drafter_shard
from pdserve.planner.gpus import NODE_GPUS, GpuSpec
from pdserve.planner.profile import (
    DrafterProfile,
    HardwareProfile,
    LinkProfile,
    WorkerProfile,
    non_default_flags,
    without_drafter,
)
from pdserve.planner.weight_costs import WeightCosts
from pdserve.scheduler.speculation.settings import SpeculationSettings
from pdserve.state.layout import ITEM_BYTES, DraftLayout, StateLayout, components_of
from pdserve.system import machine

log = logging.getLogger(__name__)

# These are assumptions, and none has been measured. The first three are the fraction of a published figure that
# kernels reach.
MATMUL_EFFICIENCY = 0.65
ATTENTION_EFFICIENCY = 0.5
BANDWIDTH_EFFICIENCY = 0.8
LAYER_SECONDS = 30e-6  # between a layer's kernels
ALL_REDUCE_SECONDS = 10e-6  # however small it is
SAMPLE_SECONDS = 5e-6
REQUEST_SECONDS = 3e-3
LINK = LinkProfile("assumed", 50e9, 20e-6)  # 400 Gbit/s for each GPU
ACTIVATION_FRACTION = 0.12  # of a GPU's memory
MIN_POOL_FRACTION = 0.05
FP8_GROUP_MULTIPLE = 64  # FP8 weights in other groups, such as MXFP8's, are multiplied in 16 bits


def matmul_tflops(gpu: GpuSpec, scheme: QuantScheme | None) -> float:
    """The peak rate of the tensor cores that multiply such a weight. It follows the kernels' `choose_rounding`."""
    match scheme:
        case (ValueType.INT8, None):
            return gpu.int8_tops or gpu.fp8_tflops or gpu.tflops
        case (ValueType.FP8_E4M3, group_size) if group_size is None or group_size % FP8_GROUP_MULTIPLE == 0:
            return gpu.fp8_tflops or gpu.tflops
        case _:
            return gpu.tflops


class _LastRank(NamedTuple):
    """Stands in for a process group. Where shards are uneven, its last rank has a largest one."""

    num_ranks: int

    def rank(self) -> int:
        return self.num_ranks - 1

    def size(self) -> int:
        return self.num_ranks


class _RankShards(NamedTuple):
    """What one rank holds, with all pipeline stages taken together."""

    weights: WeightCosts
    drafter: DrafterShard | None


class GpuEstimator:
    """Makes a profile by a roofline model: a step takes as long as reading its weights, or computing with them."""

    def __init__(self, config: WorkerConfig, folder: Path, gpu: GpuSpec) -> None:
        """`folder` has the model's configs, and needs no weights."""
        self._config = config
        self._gpu = gpu
        self._dtype = "bfloat16" if config.dtype == "auto" else config.dtype  # only its size matters here
        model = read_config(folder, config.json_model_override_args, config.context_length)
        if resolve_model_impl(model["model_type"], config.model_impl) == "transformers":
            raise StartupError(
                f"{model['model_type']} would run through transformers' layers, whose steps cannot be estimated. "
                "Measure a profile on the GPU instead."
            )
        self._model_config = model
        self._build = partial(build_on_meta, folder, model, getattr(torch, self._dtype), config.quantization)
        decoder = self._build(ParallelState())
        self.context = context_length(config, decoder.max_positions)
        self._num_layers = len(decoder.local_layers)
        self._num_heads = model.get("n_head") or model["num_attention_heads"]
        self._hidden_size = decoder.hidden_size
        self._components = components_of(decoder.state_specs())
        attentions = find_parts(decoder.weights.layers, Attention)
        self._num_sharing_layers = Counter(each.state_spec for each in attentions if each.kv_layer is not None)

        self._folder = folder
        self._draft_files = locate_draft_files(replace(config, load_format="dummy"), model)  # without its weights

        whole = self._shards_beside(decoder)
        self._weight_bytes = whole.weights.nbytes + (0 if whole.drafter is None else whole.drafter.weights.nbytes)
        self._shards_by_tp_size: dict[int, _RankShards | None] = {1: whole}

    def profile(self, hardware: str, gpu_counts: list[int] | None) -> HardwareProfile:
        """A profile with a worker for each of these numbers of GPUs that can hold the model."""
        flags = non_default_flags("cuda", vars(self._config))
        if (speculation := SpeculationSettings.from_config(self._config)) is not None:
            flags["speculative_num_steps"] = speculation.max_drafts
        if self._config.max_total_tokens:
            flags["max_total_tokens"] = self._config.max_total_tokens
        return HardwareProfile(
            model=self._config.model,
            estimate=True,
            hardware=hardware,
            device="cuda",
            context=self.context,
            flags=flags,
            sizes=self._workers(gpu_counts),
            links=[LINK],
        )

    def _workers(self, gpu_counts: list[int] | None) -> list[WorkerProfile]:
        """By default the sizes within a node, or else the two smallest beyond it."""
        if gpu_counts is None:
            within_node = self._fitting([2**power for power in range(NODE_GPUS.bit_length())])
            workers = within_node or self._fitting([NODE_GPUS * nodes for nodes in range(2, 17)])[:2]
        else:
            workers = self._fitting(gpu_counts)
            left_out = sorted(set(gpu_counts) - {worker.devices for worker in workers})
            if workers and left_out:
                listed = ", ".join(map(str, left_out))
                log.warning("the model does not fit or divide on these numbers of GPUs: %s", listed)
        if not workers:
            weights = machine.format_bytes(self._weight_bytes)
            raise StartupError(f"the model, with {weights} of weights, does not fit or divide on any of these --sizes")
        return workers

    def _fitting(self, gpu_counts: list[int]) -> list[WorkerProfile]:
        return [worker for worker in map(self._worker, gpu_counts) if worker is not None]

    def _worker(self, num_gpus: int) -> WorkerProfile | None:
        """Tensor parallel within a node, and a pipeline across nodes. None if the model does not fit or divide."""
        config = self._config
        tp_size = min(num_gpus, NODE_GPUS)
        pp_size = num_gpus // tp_size
        shards = self._rank_shards(tp_size)
        if shards is None or num_gpus % tp_size:
            return None
        weights, drafter = shards
        try:
            stages = pipeline_stages(self._model_config, pp_size)
        except StartupError as error:
            log.info("no estimate for --pp-size %d: %s", pp_size, error)
            return None
        stage_bytes = weights.nbytes * max(map(len, stages)) / self._num_layers
        stage_bytes += 0 if drafter is None else drafter.weights.nbytes
        memory = self._gpu.memory_gb * 1e9
        pool_bytes = memory * (config.mem_fraction_static or 1 - ACTIVATION_FRACTION) - stage_bytes
        if pool_bytes < MIN_POOL_FRACTION * memory:
            return None

        first_layers = tuple(stage.start for stage in stages)
        pool_dtype = pool_type(self._dtype, config.kv_cache_dtype)
        components = self._components + components_of([] if drafter is None else drafter.state_specs)
        draft_layout = None if drafter is None else DraftLayout("", (0, 0))
        empty = StateLayout(components, pool_dtype, config.page_size, (0, 0, 0), tp_size, first_layers, draft_layout)
        tokens_in_flight = config.chunked_prefill_size * max(2, pp_size)
        layout = fit_pool(config, empty, self.context, tokens_in_flight, int(pool_bytes))
        chunk = min(config.chunked_prefill_size, longest_request(layout, self.context, tokens_in_flight))
        max_running = min(config.max_running_requests, *(layout.pages[group] for group in layout.cache_groups))
        costs = self._costs(weights, layout, chunk + max_running)
        drafter_profile = None
        if drafter is not None:
            pass_cost, prefill_cost = (
                self._weight_seconds(drafter.weights, drafter.num_layers, num_tokens, tp_size)
                / self._weight_seconds(weights, self._num_layers, num_tokens, tp_size)
                for num_tokens in (1, chunk)
            )
            drafter_profile = DrafterProfile.of(layout, pass_cost, prefill_cost)
        target_layout = without_drafter(layout)
        return WorkerProfile(target_layout, None, chunk, max_running, self._weight_bytes, costs, drafter_profile)

    def _shards_beside(self, decoder: Decoder) -> _RankShards:
        """The costs of this shard of the model, and the same rank's shard of any drafter."""
        drafter = None
        if self._draft_files is not None:
            drafter = build_drafter_shard(
                self._config, self._draft_files, decoder, self._folder, self._model_config, self._dtype
            )
        return _RankShards(WeightCosts.of(decoder), drafter)

    def _rank_shards(self, tp_size: int) -> _RankShards | None:
        """The weights of one rank, with those that every rank repeats. None if the model does not divide."""
        if tp_size not in self._shards_by_tp_size:
            parallel = ParallelState(tp_group=ParallelGroup(_LastRank(tp_size)))
            try:
                self._shards_by_tp_size[tp_size] = self._shards_beside(self._build(parallel))
            except StartupError as error:  # it was built whole, so the cause is the number of ranks
                log.info("no estimate for --tp-size %d: %s", tp_size, error)
                self._shards_by_tp_size[tp_size] = None
        return self._shards_by_tp_size[tp_size]

    def _costs(self, weights: WeightCosts, layout: StateLayout, max_tokens: int) -> CostModel:
        """The costs of steps of up to `max_tokens`. Reading state is bound by bandwidth, and scoring by arithmetic."""
        tp_size = layout.tp_size
        attention_flops = self._gpu.tflops * 1e12 * tp_size * ATTENTION_EFFICIENCY
        per_key = per_pair = per_sample = 0.0
        for component in self._components:
            state = component.state
            num_layers = len(component.layers) + self._num_sharing_layers[state]  # that read it
            numbers = num_layers * numbers_on_rank(state, tp_size)
            if state.recurrent:  # it is read and written once for each sequence
                per_sample += 2 * numbers * ITEM_BYTES["float32"] / self._bandwidth
            elif is_attended(state):
                per_key += numbers * ITEM_BYTES[layout.dtype] / self._bandwidth
                per_pair += num_layers * self._num_heads * 4 * state.dim / attention_flops
        tokens = [2**power for power in range(max_tokens.bit_length() + 1)]
        seconds = [self._weight_seconds(weights, self._num_layers, num_tokens, tp_size) for num_tokens in tokens]
        return CostModel(tokens, seconds, per_sample + SAMPLE_SECONDS, per_key, per_pair, REQUEST_SECONDS)

    def _weight_seconds(self, weights: WeightCosts, num_layers: int, num_tokens: int, tp_size: int) -> float:
        """A step's time without attention: its matrix products, and each layer's launches and two all-reduces."""
        reading = weights.bytes_read(num_tokens) / self._bandwidth
        computing = num_tokens * self._matmul_seconds(weights)
        per_layer = LAYER_SECONDS
        if tp_size > 1:
            ring_bytes = 2 * (tp_size - 1) / tp_size * num_tokens * self._hidden_size * 4
            per_layer += 2 * (ring_bytes / (self._gpu.peer_gbs * 1e9 * BANDWIDTH_EFFICIENCY) + ALL_REDUCE_SECONDS)
        return max(reading, computing) + num_layers * per_layer

    def _matmul_seconds(self, weights: WeightCosts) -> float:
        """The arithmetic of one token."""
        rounds_inputs = self._dtype != "float32"
        picoseconds = sum(
            each.flops_per_token / matmul_tflops(self._gpu, each.scheme if rounds_inputs else None)
            for each in weights.matmuls
        )
        return picoseconds * 1e-12 / MATMUL_EFFICIENCY

    @property
    def _bandwidth(self) -> float:
        """Of one GPU's memory, in bytes a second."""
        return self._gpu.memory_gbs * 1e9 * BANDWIDTH_EFFICIENCY
