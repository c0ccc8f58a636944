"""What speculative decoding gains, in pdserve and in llama.cpp. Run `python -m bench.serving.speculation`."""
