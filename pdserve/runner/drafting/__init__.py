"""Runs speculative decoding's drafter: a smaller model, or a draft head. `scheduler/speculation/` decides when.

The drafter lives on the last pipeline stage, and is split over its tensor-parallel ranks as the target is. It shares
the target's kernel set, and keeps its state in cache groups of its own in the target's pool.

- `load.py`: loads it, and describes it to the leader.
- `drafter.py`: its part of a step: a pass over the tokens that it has not seen, and a further pass for each draft.
- `forward.py`: one such pass, of a smaller model or of a head.
- `hidden_states.py`: the target's hidden states, which wait in a page of each sequence until a head reads them.
- `draft_sampler.py`: draws a draft from a pass's logits, as the target would draw its token.
"""
