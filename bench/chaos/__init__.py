"""`python -m bench.chaos`: checks that no answer changes while workers are killed, frozen, drained and cut off.

`__main__` runs the scenarios of `faults` on the processes of `cluster`, whose links pass through `tcp_proxy`. `traffic`
sends the requests of `request_mix` and compares their `answers`, and `resource_growth` watches for leaks.
"""
