"""Tensor, pipeline, data and expert parallelism within one worker.

- `distributed.py` starts torch.distributed on the ranks, as `system/topology.py` numbers them.
- `parallel_state.py` says which layers, heads and experts a rank holds.
- `group.py` has the collectives.
"""
