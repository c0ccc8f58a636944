"""What the backends on third-party transfer engines (Mooncake, NIXL, Ascend's memfabric) are built from.

base.py       the base class of the Mooncake and NIXL backends. Start here.
libraries.py  imports an engine's library, or says what to install
rdma.py       the machine's RDMA devices
aliases.py    further addresses for a region, so that a fenced peer's can be unmapped
"""
