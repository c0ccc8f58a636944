"""From logits to tokens: sampling parameters, logits processors, the sampler and logprobs.

- `params.py`: `SamplingParams`, and the `SampledToken` that comes back. The HTTP process imports only this.
- `inputs.py`: what a step tells the sampler.
- `sampler.py`: the `Sampler`, which runs the logits processors and then the sampling kernel.
- `logits_processors.py`: penalties, logit bias and the minimum length. `token_history.py` has what penalties count.
- `logprobs.py`: logprobs of sampled tokens and of prompts.

To add a sampling parameter, see CONTRIBUTING.md.
"""
