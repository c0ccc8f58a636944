"""The socket that every backend keeps between a sender and a receiver, whatever carries their bytes.

gate.py    the receiver's listener, which admits one connection for each ticket. Start here.
keys.py    proof that both ends have a cluster key
stream.py  authenticated messages on the connection
links.py   the base classes of a sender's link, with its writing thread
"""
