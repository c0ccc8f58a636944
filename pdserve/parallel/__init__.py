"""Tensor, pipeline, data and expert parallelism within one worker.

- `topology.py` numbers the ranks, from the flags.
- `distributed.py` starts torch.distributed on them.
- `parallel_state.py` says which layers, heads and experts a rank holds.
- `group.py` has the collectives.
"""
