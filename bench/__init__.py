"""Comparisons with peers and targets. They produce the figures in docs/."""
