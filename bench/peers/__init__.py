"""Builds and runs the programs that pdserve is compared with."""
