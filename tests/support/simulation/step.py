"""One step in flight. It fixes its cells when it is launched, and reads and writes them when it is computed."""

from pdserve.sampling.params import SampledToken
from pdserve.state.layout import CacheGroup, Extent
from tests.support.simulation import model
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
        for entry, places in zip(step.scheduled, self._places, strict=True):
            written = [cell for _, _, new in places.values() for cell in new]
            written += pool.page(CacheGroup.RECURRENT, entry.snapshot.page) if entry.snapshot else []
            pool.enter((self, entry.sequence), STEP, entry.sequence, written)

    def compute(self, previous_samples):
        """Run the step, and return its samples. `previous_samples` are those of the step before."""
        pool, tokens = self._pool, []
        pool.write(self._zeros, [0] * len(self._zeros))
        for source, target in self._copies:
            pool.write(target, pool.read(source))
        for (sequence, start, stop, choices, snapshot, *_), places in zip(
            self.step.scheduled, self._places, strict=True
        ):
            known, future_index = sequence.token_ids, self.step.future_tokens.get(sequence)
            if future_index is not None:
                known = [*known[:start], previous_samples[future_index].id]
            error = sum(
                hash(pool.read(old)) - hash(tuple(model.states(cache_group, known, kept, start)))
                for cache_group, (kept, old, _) in places.items()
            )
            for cache_group, (_, _, new) in places.items():
                pool.write(new, model.states(cache_group, known, start, stop, error))
            if snapshot:
                state = model.states(CacheGroup.RECURRENT, known, start, snapshot.num_tokens, error)
                pool.write(pool.page(CacheGroup.RECURRENT, snapshot.page), state)
            tokens += [SampledToken(model.next_token(known, error, sequence.seed, choice)) for choice in choices]
            del pool.writers[self, sequence]
        return tokens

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
