"""Workers of any family and shape, with pools full of NaN, held to transformers."""

import itertools

import torch

from pdserve.kernels.ssm import SCAN_CHUNK as SCAN
from tests.support.backends import injection
from tests.support.cluster import at_once, body, both_legs, with_variables
from tests.support.families import CASES
from tests.support.models import Oracle, prompt, save_tiny

CHUNK = 40
EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 10, *(edge + off for edge in (SCAN, CHUNK, 28, 64) for off in (-1, 0, 1)), 150)
"""Both sides of a convolution's tail, a window, a top-k, pages of 4 and 7, a scan's chunk and a step's."""


class HybridCluster:
    def __init__(self, servers, folder, case):
        family, changes = CASES[case]
        self.servers, self.faults, self.model = servers, folder, save_tiny(folder / "model", family, **changes)
        self.oracle = Oracle(self.model)
        # The same tokens in any run: a rare draw ties two experts, and then either answer is right.
        self._seeds = itertools.count(1)
        torch.set_num_threads(1)  # beside busy workers, its threads would mostly wait for each other

    def start(self, role, *, within=(), **flags):
        usual = {"dtype": "float32", "threads": 1, "max_total_tokens": 1024, "chunked_prefill_size": CHUNK}
        usual |= {"page_size": 4 if role == "prefill" else 7, "heartbeat_timeout": 30}
        launcher = [*within, *with_variables(FAULTS=self.faults, **injection(self.faults))]
        return self.servers.start(role, model=self.model, launcher=launcher, **usual | flags)

    def ask(self, workers, request):
        response = both_legs(request, *workers) if len(workers) == 2 else workers[0].post("/generate", request)
        assert response.status_code == 200, response.text
        return response.json()

    def check(self, workers, prompts, new_tokens=12):
        """Through one worker, or a prefill and a decode worker."""
        results = at_once(lambda ids: self.ask(workers, body(ids, new_tokens)), prompts)
        for ids, result in zip(prompts, results, strict=True):
            assert len(result["output_ids"]) == new_tokens
            self.oracle.assert_greedy(ids, result["output_ids"], logprobs(result))
        return results

    def check_prompt_logprobs(self, workers, ids, start):
        (result,) = self.ask(workers, body([ids], 2) | {"logprob_start_len": start})
        self.oracle.assert_greedy(ids, result["output_ids"], logprobs(result))
        self.oracle.assert_prompt_scored(ids, start, logprobs(result, "input")[1:])

    def check_all(self, *workers):
        """Edge lengths at once, a second turn from both caches, several choices, and a scored prompt."""
        seed = next(self._seeds)
        first = self.check([worker.wait() for worker in workers], prompts := [prompt(length, seed) for length in EDGES])
        self.check(workers, [prompts[-1] + first[-1]["output_ids"] + prompt(5)])
        for ids in (prompt(28, -seed), prompt(31, -seed)):
            choices = self.ask(workers, body(ids, 9, n=3, temperature=2, sampling_seed=seed))
            assert len({tuple(choice["output_ids"]) for choice in choices}) == 3
            for choice in choices:
                self.oracle.assert_scored(ids, choice["output_ids"], logprobs(choice))
        self.check_prompt_logprobs(workers, prompts[-1], 29)
        for worker in workers:
            worker.wait_idle()
        assert len(workers) == 1 or workers[1].metric("prefill_tokens_total") == 0


def logprobs(result, side="output"):
    return [logprob for logprob, _, _ in result["meta_info"][f"{side}_token_logprobs"]]
