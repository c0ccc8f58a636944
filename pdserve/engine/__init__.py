"""The engine process: the loop that joins scheduler, runner and hand-over."""
