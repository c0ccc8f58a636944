"""One step in flight. It fixes its cells when it is launched, and reads and writes them when it is computed."""

from pdserve.sampling.params import SampledToken
from pdserve.state.layout import CacheGroup, Extent
from tests.support.simulation import drafter, model
from tests.support.simulation.pool import STEP


class StepInFlight:
    def __init__(self, pool, step):
        self._pool, self.step, self.writes = pool, step, []
        self._zeros = [cell for cache_group, page in step.pages_to_zero for cell in pool.page(cache_group, page)]
        self._copies = [
            (pool.page(cache_group, source), pool.page(cache_group, target))
            for cache_group, source, target in step.pages_to_copy
        ]
        self._places = [self._cells(*entry[:3]) for entry in step.scheduled]
        self._hidden = [drafter.hidden_cells(pool, entry.sequence) for entry in step.scheduled]
        for entry, places, hidden in zip(step.scheduled, self._places, self._hidden, strict=True):
            written = [cell for _, _, new in places.values() for cell in new] + hidden
            for page in [*entry.draft_state_pages, *([entry.snapshot.page] if entry.snapshot else [])]:
                written += pool.page(CacheGroup.RECURRENT, page)
            pool.enter((self, entry.sequence), STEP, entry.sequence, written)

        starts = {entry.sequence: entry.start for entry in step.scheduled}
        self._drafting = [
            drafter.DraftingInFlight(pool, entry, starts.get(entry.sequence, entry.stop)) for entry in step.drafting
        ]
        for drafting in self._drafting:
            pool.enter(drafting, STEP, drafting.entry.sequence, drafting.written)

    def compute(self, previous_samples, previous_drafts, random):
        """Run the step, and keep its `tokens` and `drafts`. The `previous` ones are those of the step before."""
        pool = self._pool
        pool.write(self._zeros, [0] * len(self._zeros))
        for source, target in self._copies:
            pool.write(target, pool.read(source))
        self.drafts, self.tokens = [], []
        for drafting in self._drafting:
            self.drafts.append(drafting.compute(random))
            del pool.writers[drafting]
        for entry, places, hidden in zip(self.step.scheduled, self._places, self._hidden, strict=True):
            if entry.sequence in self.step.future_drafts:
                drafts = previous_drafts[self.step.future_drafts[entry.sequence]] + [-1] * len(entry.draft_token_ids)
                entry = entry._replace(draft_token_ids=drafts[: len(entry.draft_token_ids)])
            self.tokens += self._compute_sequence(entry, places, hidden, previous_samples)
            del pool.writers[self, entry.sequence]

    def _compute_sequence(self, entry, places, hidden, previous_samples):
        pool, (sequence, start, stop, *_) = self._pool, entry
        first_draft = stop - len(entry.draft_token_ids)
        known = [*sequence.token_ids[:first_draft], *entry.draft_token_ids]
        if sequence in self.step.future_tokens:
            known = [*known[:start], previous_samples[self.step.future_tokens[sequence]].id]
        error = sum(
            hash(pool.read(old)) - hash(tuple(model.states(cache_group, known, kept, start)))
            for cache_group, (kept, old, _) in places.items()
        )
        for cache_group, (_, _, new) in places.items():
            own_stop = first_draft if cache_group is CacheGroup.RECURRENT else stop
            pool.write(new, model.states(cache_group, known, start, own_stop, error))
        copies = [*enumerate(entry.draft_state_pages, first_draft + 1), *([entry.snapshot] if entry.snapshot else [])]
        for num_tokens, page in copies:
            state = model.states(CacheGroup.RECURRENT, known, start, num_tokens, error)
            pool.write(pool.page(CacheGroup.RECURRENT, page), state)
        pool.write(hidden, [drafter.with_hidden_states(page, known, start, stop) for page in pool.read(hidden)])
        return [
            SampledToken(model.next_token(known[:length], error, sequence.seed, choice))
            for length in range(first_draft, stop + 1)
            for choice in entry.choices
        ]

    def _cells(self, sequence, start, stop):
        """For each cache group: the first token that it reads, the cells that it reads, and those that it writes."""
        layout, places = self._pool.layout, {}
        for cache_group, table in sequence.page_tables.items():
            if cache_group is CacheGroup.RECURRENT:
                places[cache_group] = (0, *[self._pool.page(cache_group, *table.pages)] * 2)
                continue
            kept, first = layout.first_needed_token(cache_group, start), table.start * layout.page_size
            cells = self._pool.cells(Extent(cache_group, first, stop, table.pages))
            assert first <= kept and len(cells) == stop - first, "a step lacks pages"
            places[cache_group] = (kept, cells[kept - first : start - first], cells[start - first :])
        return places
