"""The reference kernels: every kernel in plain torch, which defines the results that the others are checked against.

They also serve where no other set runs: on NPUs, and on CPUs without a C++ compiler.
"""
