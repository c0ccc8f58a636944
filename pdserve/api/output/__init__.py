"""The way out: from the engine's tokens to choices with text, which a route's handler then formats.

`collector.py` submits a request and gives each output to its `Choice`. That turns it into text with `text_stream.py`,
which applies stop strings on top of `detokenizer.py`. `request_stats.py` records the timings.
"""
