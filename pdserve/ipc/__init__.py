"""The messages between a worker's HTTP process and its engine process. Nothing here imports torch.

- `request.py`: a request as the engine sees it, and its outputs.
- `messages.py`: all other commands and reports.

They cross a socket as `system/framing.py` frames them.
"""
