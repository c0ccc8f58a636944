"""The KV cache, and whatever else a sequence keeps between steps: together, its *state*.

layout.py        what each layer keeps, and where each byte of it lies in a rank's pool
ledger.py        the page allocators: who holds each page and staging buffer
prefix_cache.py  page hashes, and the index from a hash to its page
pool.py          the memory itself, as tensors. It is the only module here that imports torch.
"""
