"""From logits to tokens: sampling parameters, logits processors, the sampler and logprobs.

- `params.py`: `SamplingParams`, and the `SampledToken` that comes back. The HTTP process imports only this.
- `inputs.py`: what a step tells the sampler.
- `sampler.py`: the `Sampler`, which runs the logits processors and then the sampling kernel.
- `logits_processors.py`: penalties, logit bias and the minimum length. `token_history.py` has what penalties count.
- `logprobs.py`: logprobs of sampled tokens and of prompts.

To add a sampling parameter:

1. Give `SamplingParams` a field whose default turns it off. It then reaches the sampler, is part of the hand-over's
   digest and survives failover, with no further code.
2. Accept it in the API: give `SamplingFields` in `api/input/bodies.py` a field, and pass that on in
   `make_sampling_params` in `api/input/sampling.py`.
3. Write a `LogitsProcessor` for it in `logits_processors.py`, and list that in `make_logits_processors`.
"""
