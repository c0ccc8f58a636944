"""The hand-over: each backend's bandwidth, the transfer plan, and what int8 on the wire costs."""
