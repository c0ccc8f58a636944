"""The file that `pdserve plan profile` writes: a model's costs on some hardware. Its fields are a stored format."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from pdserve import __version__
from pdserve.loadgen import results
from pdserve.planner.costs import CostModel, Count, Seconds
from pdserve.scheduler.speculation.settings import MAX_DRAFTS, SpeculationSettings
from pdserve.state.layout import ITEM_BYTES, StateLayout
from pdserve.system import devices

FORMAT = 1
MAX_PAGES = 1 << 26
KEPT_FLAGS = (
    *("revision", "dtype", "quantization", "kv_cache_dtype", "page_size", "chunked_prefill_size"),
    *("max_running_requests", "context_length", "max_mamba_cache_size", "mem_fraction_static"),
    *("transfer_protocol", "ib_device", "json_model_override_args", "model_impl"),
    *("speculative_algorithm", "speculative_num_steps", "speculative_draft_model_path"),
    *("speculative_draft_model_revision", "speculative_draft_model_quantization"),
)

RelativeCost = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class DrafterProfile(msgspec.Struct, frozen=True):
    """What the model that drafts for a worker costs it, beside the weights."""

    pass_cost: RelativeCost  # of drawing one draft for a batch, in decode steps of that batch
    prefill_cost: RelativeCost  # of computing a prompt, as a share of the time in the worker's own `costs`
    bytes_per_token: Bytes  # of its KV cache, which crosses in a hand-over
    pool_bytes: Bytes  # of all ranks

    @classmethod
    def of(cls, layout: StateLayout, pass_cost: float, prefill_cost: float) -> "DrafterProfile":
        """`layout` is a worker's, with the drafter's components."""
        target = without_drafter(layout)
        pool_bytes = sum(layout.nbytes(rank) - target.nbytes(rank) for rank in range(layout.num_ranks))
        return cls(pass_cost, prefill_cost, layout.bytes_per_token - target.bytes_per_token, pool_bytes)


def without_drafter(layout: StateLayout) -> StateLayout:
    """The target's part of a layout, which is all that a profile stores and a plan simulates."""
    components = tuple(component for component in layout.components if not component.state.draft)
    return msgspec.structs.replace(layout, components=components, drafter=None)


class WorkerProfile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The KV cache, limits and step costs of a worker of one size."""

    layout: StateLayout  # with its pool, and its tensor and pipeline sizes
    threads: Count | None  # of each rank, on a CPU
    chunk: Count  # --chunked-prefill-size
    max_running: Count
    weight_bytes: Annotated[int, msgspec.Meta(ge=0)]  # with any drafter's
    costs: CostModel  # without drafts
    drafter: DrafterProfile | None = None

    def __post_init__(self) -> None:
        layout = self.layout
        if not (layout.components and layout.dtype in ITEM_BYTES and layout.is_valid) or layout.drafter:
            raise ValueError("no worker has such a `layout`")
        if max(layout.pages) > MAX_PAGES or min(layout.pages) < 0:
            raise ValueError(f"an arena has from 0 to {MAX_PAGES:,} pages")

    @property
    def devices(self) -> int:
        """Its size: a number of GPUs, or of cores."""
        return self.layout.num_ranks * (self.threads or 1)

    @property
    def flags(self) -> dict[str, int]:
        """The flags that start a worker of this size."""
        sizes = {"tp_size": self.layout.tp_size, "pp_size": len(self.layout.stages)}
        parallel = {name: size for name, size in sizes.items() if size > 1}
        return parallel if self.threads is None else parallel | {"threads": self.threads}


class LinkProfile(msgspec.Struct, frozen=True):
    """The speed of one transfer backend, from one rank to another."""

    backend: str
    bytes_per_second: Annotated[float, msgspec.Meta(ge=1, le=1e15)]
    round_trip: Seconds


class HardwareProfile(msgspec.Struct, kw_only=True):
    """A model on one kind of hardware: each size of worker that was profiled, and each link."""

    format: int = FORMAT
    created: str = msgspec.field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    pdserve: str = __version__  # the version that made it
    model: str
    estimate: bool  # from published figures, with nothing measured
    hardware: str
    device: Literal["cpu", "cuda", "npu"]
    context: Count
    flags: dict[str, str | int | float]  # of the workers, where they are not the defaults
    sizes: Annotated[list[WorkerProfile], msgspec.Meta(min_length=1)]
    links: Annotated[list[LinkProfile], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        if len({(size.layout.components, size.layout.dtype, size.layout.page_size) for size in self.sizes}) > 1:
            raise ValueError("its sizes differ in their model, pool type or page size")
        if len({size.devices for size in self.sizes}) < len(self.sizes):
            raise ValueError("two of its sizes have the same number of devices")
        if self.flags.get("speculative_num_steps", 1) not in range(1, MAX_DRAFTS + 1):
            raise ValueError(f"`speculative_num_steps` is from 1 to {MAX_DRAFTS}")

    @property
    def speculation(self) -> SpeculationSettings | None:
        """How its workers speculate, if they do."""
        if "speculative_num_steps" not in self.flags:
            return None
        algorithm = str(self.flags.get("speculative_algorithm", "NGRAM"))
        return SpeculationSettings(algorithm, int(self.flags["speculative_num_steps"]))

    def format_devices(self, number: int) -> str:
        """Such as `1 GPU` or `8 cores`."""
        unit = {"cpu": "core", "cuda": "GPU", "npu": "NPU"}[self.device]
        return f"{number} {unit}" if number == 1 else f"{number} {unit}s"

    def __str__(self) -> str:
        source = "AN ESTIMATE from the published figures of" if self.estimate else "measured on"
        return f"{self.model}, {source} {self.hardware}"


def non_default_flags(device: str, given: Mapping[str, Any]) -> dict[str, str | int | float]:
    """Those of a profiled worker's flags that a deployment must repeat to behave alike."""
    defaults = dict(vars(devices.config_for_device("decode", device, {})))
    defaults["model_impl"] = "pdserve"  # a worker reports what auto chose, and auto chooses this wherever it can
    return {name: given[name] for name in KEPT_FLAGS if given[name] not in (None, "auto", defaults[name])}


def load(path: Path) -> HardwareProfile:
    return results.read_versioned(path, HardwareProfile, FORMAT, "a file of `pdserve plan profile`")
