"""The hand-over protocol, with no I/O: events and a time come in, and actions go out.

messages.py    what two workers say to each other. Start here.
sender.py      the sender's state machine
receiver.py    the receiver's state machine
actions.py     what those two ask the engine to do
offers.py      how far ahead of its steps a sender offers prompts
grants.py      how much a receiver grants to one sender
validation.py  what each side checks of the other's messages
rooms.py       what a sender remembers, so that late messages are harmless
rank_paths.py  which of the sender's ranks sends what to which of the receiver's
inspection.py  lists the attempts that are under way
"""
