"""The layers that models are made of, each holding one rank's shard of its weights.

`decoder.py` has the forward pass: an embedding, a stack of residual blocks and the LM head. The other files are the
sublayers that fill those blocks. They compute only through `kernels/interface.py`, so they run on any device.
`draft_head.py` has the interface of a head for speculative decoding, and `heads.py` the two kinds of head.
"""
