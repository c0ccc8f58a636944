"""When FlashInfer's wrappers are made and planned, and the memory that they share.

A wrapper holds a plan for one step and one shape of layer. A graph reads its plan from fixed addresses, so each graph
has its own wrapper. Plans reach the GPU in stream order, so those wrappers can share their buffers.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pdserve.kernels.cuda.target import GpuTarget, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch

log = logging.getLogger(__name__)


class Workspace:
    """Buffers that grow on demand. A wrapper keeps alive the ones that it was made with."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[Hashable, Tensor] = {}

    def take(self, purpose: Hashable, count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        if purpose not in self._buffers or len(self._buffers[purpose]) < count:
            self._buffers[purpose] = torch.zeros(next_power_of_2(count), dtype=dtype, device=self._device)
        return self._buffers[purpose]

    def ints(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._device)


def graph_key(batch: ForwardBatch) -> tuple[int, int]:
    """What tells the graphs apart: the rows and the sequences that their batches are padded to."""
    return len(batch.input_ids), len(batch.seq_lens)


class Wrappers(ABC):
    """FlashInfer's wrappers for one shape of layer: those of eager steps, and one for each CUDA graph."""

    def __init__(self, shape: Any, target: GpuTarget, workspace: Workspace) -> None:
        self.shape = shape
        self.target = target
        self.workspace = workspace
        self.graphs: dict[tuple[int, int], Any] = {}  # by `graph_key`
        self._copied = torch.cuda.Event() if target.device.type == "cuda" else None

    def plan(self, batch: ForwardBatch, graph: bool) -> None:
        """A wrapper stages its plan in one pinned buffer, which the GPU must have read before the next is written.

        The wait is for the step before to begin, not to end, and it has begun unless three steps are in flight.
        """
        if self._copied is not None:
            self._copied.synchronize()
        self._plan(batch, graph)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(self.target.device))

    @abstractmethod
    def add_graph(self, rows: int, sequences: int, pages: int) -> None: ...

    @abstractmethod
    def _plan(self, batch: ForwardBatch, graph: bool) -> None: ...


Kind = TypeVar("Kind", bound=Wrappers)


class WrapperPlanner:
    """Plans each shape's wrappers once for each step.

    Layers make their shapes known as they first run, which is never during a capture.
    """

    def __init__(self, target: GpuTarget) -> None:
        self._target = target
        self._workspace = Workspace(target.device)
        self._target_wrappers: dict[Hashable, Any] = {}  # by shape
        self._drafter_wrappers: dict[Hashable, Any] = {}
        self._wrappers = self._target_wrappers  # those of this step
        self._planned: set[Hashable] = set()
        self._declined: set[str] = set()
        self._step: tuple[ForwardBatch, bool] | None = None

    def begin(self, batch: ForwardBatch, graph: bool, is_drafter: bool) -> None:
        """Starts a step. No layer runs in a graph's replay, so that is planned here. Others plan as layers come."""
        self._step = batch, graph
        self._wrappers = self._drafter_wrappers if is_drafter else self._target_wrappers
        self._planned.clear()
        for shape, wrappers in self._wrappers.items():
            if graph and graph_key(batch) in wrappers.graphs:
                wrappers.plan(batch, graph)
                self._planned.add(shape)

    def wrappers_for(self, kind: type[Kind], shape: Hashable, batch: ForwardBatch) -> Kind:
        """The wrappers for this shape, planned for this step. `batch` is the one on the device."""
        if self._step is None:
            raise RuntimeError("FlashInfer's attention ran without a plan. Call `plan` before each step.")
        if shape not in self._wrappers:
            self._wrappers[shape] = kind(shape, self._target, self._workspace)
        wrappers: Kind = self._wrappers[shape]
        if shape not in self._planned:
            host_batch, graph = self._step
            if graph:
                wrappers.add_graph(*graph_key(batch), len(batch.page_table))
            wrappers.plan(host_batch, graph)
            self._planned.add(shape)
        return wrappers

    def log_fallback(self, what: str) -> None:
        """Says once that the Triton kernel runs for this."""
        if what not in self._declined:
            self._declined.add(what)
            log.info("FlashInfer has no kernel for %s. Using the Triton kernel there.", what)
