"""Speculative decoding: guess a sequence's next tokens, and verify all the guesses in one step.

A *proposer* gives a decoding sequence *draft tokens*. Its next step has a row for its newest token and one for each
draft, and samples from every row with the random number that this position always has. The sequence keeps the samples
up to the first that differs from its draft. So its text is the one that it would have had without drafts.
`../verification.py` does that part, and this package proposes the drafts.

    settings.py        the algorithm and the longest draft, from the flags
    proposer.py        what the scheduler asks of a proposer
    ngram.py           NGRAM, which looks drafts up in earlier text
    model_proposer.py  STANDALONE, EAGLE3 and NEXTN, whose *drafter* is a model. It runs in `runner/drafting/`.
    draft_cache.py     the pages of a drafter's KV cache
    grammar_drafts.py  drafts under a grammar, which cuts some and forces others
    costs.py           what a draft costs in time, and so how likely it must be to pay
"""
