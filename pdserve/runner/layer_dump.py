"""Saves each layer's output for --debug-dump-layers, to find where two runs diverge."""

import logging
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import LayerDone
from pdserve.layers.model import Model
from pdserve.state.pool import StatePool

log = logging.getLogger(__name__)

FORMAT = "1"
MAX_STEPS = 1000


class LayerDump:
    """Stands in for the compiled forward pass, and writes a safetensors file for each step."""

    def __init__(self, folder: Path, decoder: Model, pool: StatePool) -> None:
        """It makes a new folder, whose path begins with `folder`."""
        self._decoder = decoder
        self._pool = pool
        self._steps = 0  # that have been saved
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
        except OSError as error:
            raise StartupError(
                f"--debug-dump-layers cannot make a folder in {folder.parent}: {error.strerror}"
            ) from error

    def __call__(self, batch: ForwardBatch, layer_done: LayerDone | None) -> Tensor:
        if self._steps >= MAX_STEPS or not len(batch.input_ids):
            return self._decoder.forward(self._pool, batch, layer_done)
        rows = {"tokens": batch.input_ids, "positions": batch.positions, "outputs": batch.logits_indices}
        saved = {name: column.to("cpu", copy=True) for name, column in rows.items()}

        def save_layer(layer: int, hidden_states: Tensor) -> None:
            saved[f"layer.{layer}"] = hidden_states.to("cpu", torch.float32, copy=True).contiguous()

        logits = self._decoder.forward(self._pool, batch, layer_done, save_layer)
        try:
            save_file(saved, self._folder / f"step-{self._steps:04d}.safetensors", {"format": FORMAT})
            self._steps += 1
        except (OSError, SafetensorError) as error:
            log.warning("cannot write to %s: %s", self._folder, error)
            self._steps = MAX_STEPS
        if self._steps == MAX_STEPS:
            log.warning("no more layers are dumped")
        return logits
