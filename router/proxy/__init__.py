"""Relays a client's request to its workers, and their answer back.

- `relay`: one request from start to end, over all its attempts. Start here.
- `admission`: the limit on requests in flight, and the queue behind it.
- `attempt`: one try on one pair of workers, and any migration from there.
- `leg`: one HTTP call to one worker.
- `retries`: whether a request is tried again after a failure.
- `resume_log`, `response_budget`: bound the memory of what is held for a later attempt.
"""
