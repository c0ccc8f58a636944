"""`pdserve bench`: workloads, a client that sends them on schedule, and what it measures."""
