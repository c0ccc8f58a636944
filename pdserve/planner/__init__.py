"""`pdserve plan`: profiles of workers, and a simulated cluster that runs the real scheduler, cache and routing."""
