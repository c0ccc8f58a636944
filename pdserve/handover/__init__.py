"""The hand-over: moves a request's KV cache from one worker, the sender, to another, the receiver.

    protocol/  the messages and the two state machines, which take every decision. Pure: no socket, clock or tensor.
    control/   the control plane: the bootstrap server, and the WebSocket sessions that carry those messages
    data/      the data plane: what each rank does to write pages to another rank and to verify them

The bytes themselves go through `transfer_backends`. The manual's internals walk through the protocol.
"""
