"""The engine process: it schedules steps, has the ranks run them, and returns tokens to the HTTP process.

Start with `EngineLoop.step` in `loop.py`: schedule, run, update.

- `core.py`: every decision of one replica, as a pure object. It holds the scheduler and both sides of the hand-over.
- `step_builder.py`: from the scheduler's output to the ranks' step input.
- `grammar_manager.py`: the masks of structured output, computed beside the loop.
- `mask_job.py`: the masks of one sequence, for its next token and for its drafts.
- `executor.py`: sends commands to ranks, and collects their replies.
- `leader.py`: start-up, and all I/O with the HTTP process and with other workers.
- `__main__.py`, `rendezvous.py`, `pool_sizing.py`: how the process and its ranks start, and how large the pool is.
- `offline.py`: an engine without a server, for benchmarks and tests.
"""
