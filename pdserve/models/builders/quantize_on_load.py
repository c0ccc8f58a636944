"""--quantization int8, int4 and fp8: reads a shard of a 16-bit matrix, with the numbers that the whole would get."""

import itertools
import math

import torch
from torch import Tensor

from pdserve.kernels.quantized import QuantizedWeight
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.quantized_digest import quantized_digest
from pdserve.models.quantization.online import online_scheme, quantize
from pdserve.models.quantization.quantized_tensor import MatrixSlice


def read_and_quantize(
    checkpoint: Checkpoint | DummyCheckpoint,
    method: str,
    device: torch.device,
    name: str,
    shape: tuple[int, ...],
    *shard: range,
    transposed: bool,
    is_embedding: bool,
) -> QuantizedWeight:
    """`Checkpoint.read_weight` for an unquantized tensor, which is quantized on `device`.

    A scale depends on its whole group, or its whole row. So those are quantized whole, and then cut.
    """
    ranges = [*shard, *map(range, shape[len(shard) :])]
    output_axis, input_axis = (-1, -2) if transposed else (-2, -1)
    rows = ranges[output_axis]
    columns = ranges[input_axis]
    in_features = shape[input_axis]
    scheme = online_scheme(method, is_embedding)
    runs = _whole_groups(columns, scheme.group_size or in_features, in_features)

    def read(run: range) -> Tensor:
        ranges[input_axis] = run
        matrix = checkpoint.read(name, shape, *ranges).flatten(0, -2).to(device)
        return matrix.T if transposed else matrix

    matrix = read(runs[0]) if len(runs) == 1 else torch.cat([read(run) for run in runs], dim=1)
    weight = quantize(matrix, method, is_embedding=is_embedding, name=f"the tensor {name}")
    if isinstance(checkpoint, Checkpoint):  # so that workers pair only if they have rounded alike
        index = tuple(each.start for each in ranges[:-2])
        matrix_slice = MatrixSlice(index, rows, range(runs[0].start, runs[-1].stop))
        checkpoint.digests |= quantized_digest(name, weight.to(torch.device("cpu")), matrix_slice, columns)

    if weight.in_features == len(columns):
        return weight
    start = columns.start - runs[0].start
    return weight.columns(range(start, start + len(columns)))


def _whole_groups(columns: range, group_size: int, in_features: int) -> list[range]:
    """Runs of whole groups that together cover `columns`.

    A group that two ranks share is a run of its own, since the digest needs their reads to be equal or disjoint.
    """
    edges = set()
    for cut in (columns.start, columns.stop):
        if cut < in_features:
            edges.add(cut // group_size * group_size)
        edges.add(min(math.ceil(cut / group_size) * group_size, in_features))
    return list(itertools.starmap(range, itertools.pairwise(sorted(edges))))
