"""What every pdserve process needs of the machine that it runs on. Nothing here imports torch.

`machine.py` has its cores and memory, `devices.py` its accelerators, `network.py` its sockets, and `processes.py`
signals and lifetimes. `logs.py`, `tracing.py` and `terminal.py` are the ways out, and `cluster_key.py` reads the secret
that a cluster's processes share. `topology.py` numbers a worker's ranks, and `framing.py` carries messages between its
processes.
"""
