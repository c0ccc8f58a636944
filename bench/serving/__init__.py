"""Whole servers, measured through HTTP: speed, goodput, memory and failover."""
