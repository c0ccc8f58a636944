"""`pdserve bench`: a load generator for any OpenAI-compatible or SGLang server. Start at `benchmark.py`.

`datasets.py` makes the requests of `workload.py`, and `prompts.py` their text. `client.py` sends them on schedule, in
the forms of `routes.py`. `results.py` keeps the timings, for `tables.py` and `plot.py`, and `sweep.py` searches for the
highest rate. `one_batch.py` times the engine with no server.
"""
