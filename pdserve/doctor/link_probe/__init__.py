"""`pdserve doctor --peer`: a running worker writes random bytes to the doctor, through each of its transfer backends.

messages.py  what the two say to each other, over a channel of the worker's bootstrap server
client.py    the doctor's side
server.py    the worker's side
"""
