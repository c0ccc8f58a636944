"""The check of sampling: greedy, temperature, each filter alone, all together, and a grammar's mask."""

import numpy as np
import torch

from pdserve.runner.kernel_check.checker import CheckGroup, checks

LIKELY_TOKENS = 24

SAMPLING_PARAMS = [  # temperature, top-k, top-p, min-p, and the uniform number
    (0.0, 0, 1.0, 0.0, 0.5),
    (0.6, 0, 1.0, 0.0, 0.3),
    (1.0, 3, 1.0, 0.0, 0.001),
    (1.0, 0, 0.4, 0.0, 0.001),
    (1.0, 0, 1.0, 0.6, 0.001),
    (2.0, 0, 1.0, 0.0, 0.999),
    (0.8, 9, 0.8, 0.1, 0.4),
]


class SamplingCheck(CheckGroup):
    @checks("sample")
    def sample(self, vocab: int) -> None:
        """A few tokens, spread over the vocabulary, have all the probability, so rounding cannot change a sample.

        Their logits rise with their ids. A small uniform number therefore picks the very token at a filter's edge.
        """
        checker = self.checker
        params = torch.tensor(SAMPLING_PARAMS, dtype=torch.float64)
        likely = torch.linspace(0, vocab - 1, LIKELY_TOKENS, dtype=torch.float64).round().long().unique()
        logits = torch.full((len(params), vocab), -100.0)
        logits[:, likely] = torch.linspace(-2, 0, len(likely))

        allowed = np.ones((len(params), -(-vocab // 32) * 32), dtype=bool)
        allowed[::2, likely[1::2].numpy()] = False
        bitmasks = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little")).view(torch.int32)

        expected = checker.reference.sample(logits, params, bitmasks)
        actual = checker.kernels.sample(logits.to(checker.device), params, bitmasks.to(checker.device))
        checker.compare_exactly(actual.cpu(), expected, f"a vocabulary of {vocab}")
