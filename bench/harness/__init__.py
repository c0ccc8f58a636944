"""What the benchmarks share: servers in the background, a tiny model, and the reporting of ratios."""
