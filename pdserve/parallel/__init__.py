"""How a worker's model is spread over ranks, and the collectives between them."""
