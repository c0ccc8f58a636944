"""Paged attention in Triton: `paged.py` over `online_softmax.py`. `sinks.py` completes FlashInfer's attention."""
