"""The way in: from a request's body and headers to `EngineRequest`s that the engine can trust.

`parsing.py` decodes the JSON into the structs of `bodies.py`, from which a route's handler makes `GenerateInput`s.
`processor.py` tokenizes each and validates it, within `limits.py` and `cost.py`.

To add a sampling parameter, give it a field in `SamplingFields` (`bodies.py`), which all routes share, and pass it on
in `sampling.py`: into `SamplingParams` if the engine's sampler applies it, or into `TextRules` if the detokenizer does.
"""
