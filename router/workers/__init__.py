"""The workers that the balancer knows.

- `registry`: the list of them, and their health checks.
- `worker`, `load`: one worker, and the part of it that routing policies see.
- `models`, `pairing`: which workers serve which model, and which of those may serve a request together.
- `capacity`: which workers are large enough for a request.
- `kubernetes`, `pods`: finds workers with --k8s-selector.
"""
