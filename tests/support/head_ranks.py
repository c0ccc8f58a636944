"""A draft head's ranks as threads of the test's process, given the reference's features and stepped by hand."""

from functools import partial

import torch

from pdserve.kernels.forward_batch import empty_host_batch
from pdserve.models.drafters.loader import load_draft_head
from pdserve.models.loader import load_model
from pdserve.models.loading.config import read_config
from pdserve.models.loading.digest import weights_digest
from pdserve.state.layout import StateLayout, components_of
from pdserve.state.pool import StatePool
from tests.support.drafting import record_proposals
from tests.support.engine import generate, load
from tests.support.gpu import DEVICE
from tests.support.models import prompt
from tests.support.ranks import each, places

PAGE_SIZE, NUM_PAGES = 4, 10


class HeadRanks:
    """With a `head` folder, the algorithm defaults to EAGLE3. `shape` is as `places` takes it."""

    def __init__(
        self,
        target,
        head=None,
        algorithm=None,
        kernels="cpu",
        dtype="float32",
        quantization=None,
        target_quantization=None,
        dummy=False,
        **shape,
    ):
        config = read_config(target)
        algorithm = algorithm or ("EAGLE3" if head else "NEXTN")
        options = {"dummy": dummy, "quantization": target_quantization}
        self.device = torch.device(DEVICE if kernels == "triton" else "cpu")
        load_target = partial(load_model, target, config, dtype, "auto", kernels, 1, device=self.device, **options)
        self.models = each(load_target, places(**shape))
        self.targets = [model for model in self.models if model.decoder.computes_logits]
        self.loaded = each(
            lambda model: load_draft_head(
                algorithm, model, target, config, head, quantization=quantization, dummy=dummy
            ),
            self.targets,
        )
        self.head = self.loaded[0].head
        self.digest = weights_digest(loaded.digests for loaded in self.loaded)

    def logits(self, reference, token_ids, drafts):
        """What `HeadReference.logits` gives. The tokens come in two chunks, and every replica runs the same ones."""
        tp_size = self.targets[0].decoder.parallel.tp_group.size
        components = components_of(self.head.state_specs())
        layout = StateLayout(components, self.targets[0].pool_dtype, PAGE_SIZE, (NUM_PAGES,) * 3, tp_size, (0,))
        features = [feature.to(self.device) for feature in reference.features(token_ids[:-1])]
        batch = partial(_batch, self.device)
        length = len(token_ids) - 1

        def run(rank):
            head, pool = self.loaded[rank].head, StatePool(layout, rank % tp_size, device=self.device)
            pool.bytes[:] = 0xFF
            hidden_states = head.combine_features(features)
            head.forward(pool, batch(token_ids[1:6], 0, wants_logits=False), hidden_states[:5])
            outputs = [head.forward(pool, batch(token_ids[6:], 5), hidden_states[5:])]
            for position, draft in enumerate(drafts[:-1], length):
                outputs.append(head.forward(pool, batch([draft], position), outputs[-1].hidden_states))
            return torch.cat([output.logits for output in outputs])

        logits = each(run, range(len(self.loaded)))[0].cpu()
        if self.head.target_token_ids is None:
            return logits
        widened = torch.full((len(drafts), self.targets[0].decoder.vocab_size), -torch.inf)
        return widened.index_copy(1, self.head.target_token_ids.long().cpu(), logits)

    def assert_matches(self, reference, atol=1e-3):
        token_ids, drafts = prompt(23), prompt(4)
        expected = reference.logits(token_ids, drafts)
        torch.testing.assert_close(self.logits(reference, token_ids, drafts), expected, atol=atol, rtol=0)


def assert_drafts_as(reference, target, settings):
    """An engine with these settings proposes the reference's greedy drafts, and answers as one without them does."""
    flags = {"dtype": "float32", "page_size": 4, "chunked_prefill_size": 12}
    engine = load(target, **flags, **settings)
    proposals = record_proposals(engine)
    prompts = [prompt(21), prompt(6)]
    assert generate(engine, prompts, 6) == generate(load(target, **flags), prompts, 6)
    assert sum(len(proposal.drafts) for proposal in proposals) >= 12
    for proposal in proposals:
        assert proposal.drafts == reference.drafts(proposal.token_ids, len(proposal.drafts))


def _batch(device, input_ids, start, wants_logits=True):
    """The next tokens of one sequence, whose pages are in order."""
    positions = range(start, start + len(input_ids))
    columns = {"input_ids": input_ids, "positions": positions, "query_start_loc": [0, len(input_ids)]}
    columns |= {"seq_lens": [positions.stop], "logits_indices": [len(input_ids) - 1] * wants_logits}
    tables = {"slot_mapping": positions, "page_table_starts": [0], "page_table": range(NUM_PAGES)}
    columns |= tables | {f"window_{name}": column for name, column in tables.items()}
    batch = empty_host_batch()._replace(**columns)
    return batch._make(torch.tensor(list(column), dtype=torch.int32, device=device) for column in batch)
