"""A stand-in for CUDA graphs. A replay repeats the recorded launches on the same tensors, and none of our Python."""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        call = partial(operation, *arguments, **(options or {}))
        result = call()
        assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)), f"{operation} reads from the device"
        if operation._schema.is_mutable:
            self.launches.append(call)
        elif not operation.is_view and "empty" not in str(operation):
            self.launches.append(lambda: torch._foreach_copy_(tree_leaves(result), tree_leaves(call())))
        return result

    def replay(self):
        for launch in self.launches:
            launch()


def install(monkeypatch):
    run = InterpretedFunction.run

    @contextlib.contextmanager
    def capture(graph, pool, capture_error_mode):
        def record(*arguments, **options):
            graph.launches.append(partial(run, *arguments, **options))

        with monkeypatch.context() as patch, graph:
            patch.setattr(InterpretedFunction, "run", record)
            yield

    monkeypatch.setattr("pdserve.runner.cuda_graphs.CAPTURING_DEVICES", ("cpu",))
    for name, value in {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": object}.items():
        monkeypatch.setattr(torch.cuda, name, value)
