"""An 8B Llama with random weights on one GPU, against that GPU's limits and against FlashInfer."""
