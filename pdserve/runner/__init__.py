"""What every rank does at its leader's command: it runs steps on its shard of the model, and decides nothing.

- `rank.py`: a rank and its step thread. `commands.py` has what it is told, and `follower.py` connects it to its leader.
- `model_runner.py`: one step, from its `step_input.py` through the forward pass to sampled tokens.
- `drafting/`: speculative decoding's drafter, which runs after that or alone.
- `input_batch.py`, `input_packing.py`, `cuda_graphs.py`: the forward pass's inputs, and their way to the device.
- `device_events.py`: callbacks that follow a device's progress.
- `load.py`, `memory_profile.py`, `kernel_check/`: start-up.
- `profiler.py`, `layer_dump.py`: debugging.
"""
