"""Compiles a client's grammar where it can harm nobody: it may take any time or memory, or crash its library.

`compiler.py` is the HTTP process's side, `fork_server.py` the process that forks for each job, and `messages.py` what
passes between them.
"""
