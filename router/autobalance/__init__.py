"""--auto-balance: switches workers to the role that is the bottleneck. `rules` decides, and `loop` carries it out."""
