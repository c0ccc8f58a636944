"""The hand-over's data plane: what each rank does to move the KV cache. It decides nothing.

commands.py         what the leader tells its ranks to do. Start here.
transfers.py        the thread that carries out writes, layer by layer, and verifications
plan.py             which bytes of one pool go where in another
checksums.py        checksums of those bytes, on either side
wire.py             packs the KV cache in a narrower type for the way, and unpacks it
links.py            a rank's connections to the ranks of its peers
streams.py          the device streams that transfers run on
backend_choice.py   from a worker's flags to its transfer backends; it imports no torch
backend_startup.py  starts them on a rank's pool
"""
