"""A proposer that knows the answers, for tests of verification that need drafts of every quality."""

import random

from pdserve.scheduler.speculation.proposer import Proposer


class KnowingProposer(Proposer):
    """Proposes the tokens that will come, of a random number, and now and then spoils one."""

    def __init__(self, settings, answers, wrong_tokens, seed=0):
        """`answers` has the token ids of each (request id, choice). A spoiled draft is one of `wrong_tokens`."""
        super().__init__(settings)
        self._answers, self._wrong_tokens, self._random = answers, wrong_tokens, random.Random(seed)

    def on_new_tokens(self, sequence, batch_size):
        following = self._answers[sequence.request.id, sequence.choice][sequence.num_output_tokens :]
        following += [0] * self.settings.max_drafts  # beyond a stop token
        count = self._random.randint(0, self.max_drafts(sequence))
        sequence.draft_token_ids = [
            token if self._random.random() < 0.8 else self._random.choice(self._wrong_tokens)
            for token in following[:count]
        ]


def know_answers(engine, answers, num_choices=1, wrong_tokens=None):
    """Gives an engine with NGRAM a `KnowingProposer`, from the result of `generate`."""
    by_choice = {divmod(index, num_choices): [token.id for token in tokens] for index, tokens in enumerate(answers)}
    scheduler = engine.core.scheduler
    scheduler.proposer = KnowingProposer(
        scheduler.proposer.settings, by_choice, wrong_tokens or range(engine.sizing.vocab_size)
    )


def record_steps(engine):
    """A list that gains the input of each of the engine's steps from now on."""
    steps, execute = [], engine.runner.execute
    engine.runner.execute = lambda step: steps.append(step) or execute(step)
    return steps


def assert_same_drafts(proposals, others):
    """Wherever two engines drafted after the same tokens, they drew the same. Overlap may move some of those places."""
    ours, theirs = ({(each.choice, *each.token_ids): each.drafts for each in side} for side in (proposals, others))
    shared = ours.keys() & theirs.keys()
    assert len(shared) > len(ours) / 2
    assert all(ours[key] == theirs[key] for key in shared)
