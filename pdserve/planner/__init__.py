"""`pdserve plan`: finds how many prefill and decode workers a workload needs, on a simulated cluster.

A *profile* (`profile.py`) has a model's step costs (`costs.py`) on some hardware, as `probes.py` measures them or
`estimate.py` derives them. `cluster.py` runs the real scheduler, cache and routing with those costs on a simulated
clock. `search.py` tries *splits* of the devices among the roles on it, and `plan.py` drives that. `report.py`,
`plot.py` and `helm.py` write the answer. `speculation.py` says what drafts gain.
"""
