"""The balancer: its CPU time, and its policies on a recorded trace."""
