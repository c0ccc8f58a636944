"""Times work on the GPU, and knows the peaks to compare it with."""

import math
from collections.abc import Callable
from functools import partial

import torch

PEAKS = {"H100 80GB HBM3": (3.35e12, 989.4e12), "H200": (4.8e12, 989.4e12), "A100-SXM4-80GB": (2.039e12, 312e12)}
"""Bytes and dense bfloat16 operations a second, from NVIDIA's data sheets."""


def peaks(device: str) -> tuple[float, float]:
    """This GPU's entry of `PEAKS`, or NaNs."""
    gpu = torch.cuda.get_device_name().removeprefix("NVIDIA ") if device == "cuda" else "none"
    return PEAKS.get(gpu, (math.nan, math.nan))


def graph_timer(work: Callable[[], None], device: torch.device) -> Callable[[], float]:
    """Times a CUDA graph of `work`, so that no launch counts. A rehearsal runs it once, and its times are NaN."""
    work()
    if device.type != "cuda":
        return lambda: math.nan
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return partial(_seconds, graph, work)


def _seconds(graph: torch.cuda.CUDAGraph, _kept_alive: object) -> float:
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    began.record()
    graph.replay()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1e3
