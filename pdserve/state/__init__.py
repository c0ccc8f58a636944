"""What a request keeps between steps: its layout in memory, the pool, and who holds each page."""
