"""Lets a response go on at another worker, after a failure, a drain or a role switch.

`resume_log.py` writes and reads the lines that the balancer keeps for that. `resume.py` rebuilds the choices from them
on the new worker. `migration.py` sends a running request's KV cache along, so that nothing is computed again.
"""
