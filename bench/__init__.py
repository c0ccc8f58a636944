"""Comparisons with peers. They produce the figures in docs/performance.md."""
