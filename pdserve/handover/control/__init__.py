"""The hand-over's control plane: how two workers find each other and exchange the protocol's messages.

    sessions.py          pairs with peers, and passes their messages to the state machines. Start here.
    engine_interface.py  what that needs of the engine
    bootstrap.py         the bootstrap server, at which a sender is found
    client.py            the calling side of that server
    channel.py           typed, sealed messages and heartbeats over one WebSocket
    auth.py              proof of the cluster key in HTTP requests

The ranks of one worker, and `pdserve doctor --peer`, use the same server and channel.
"""
