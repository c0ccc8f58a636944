"""The planner: its predictions against a real cluster, and its own speed."""
