"""A model's ranks as threads of the test's process, joined by real gloo groups and stepped by hand."""

import datetime
import itertools
import random
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial

import torch
import torch.distributed as dist

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import BatchLimits
from pdserve.models.loader import load_model
from pdserve.models.loading.config import read_config
from pdserve.models.loading.model_impl import resolve_model_impl
from pdserve.parallel.group import ParallelGroup
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.model_runner import compiled_forward
from pdserve.state.layout import CacheGroup, StateLayout, components_of, pages_for
from pdserve.state.pool import StatePool

SEQUENCES, LONGEST = 3, 160


def each(function, items):
    threads = ThreadPoolExecutor(len(items))
    futures = [threads.submit(function, item) for item in items]
    threads.shutdown(wait=False)
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def places(tp=1, pp=1, dp=1, ep=1):
    """`tp` is that of attention. The `dp` replicas share their experts."""
    store, sizes = dist.HashStore(), (dp, pp, tp)

    def group(at, axis):
        if sizes[axis] == 1:
            return ParallelGroup()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = datetime.timedelta(seconds=30)
        members = dist.PrefixStore(f"{axis} {at[:axis]} {at[axis + 1 :]}", store)
        return ParallelGroup(dist.ProcessGroupGloo(members, at[axis], sizes[axis], options))

    everywhere = list(itertools.product(*map(range, sizes)))
    return each(lambda at: ParallelState(group(at, 2), group(at, 1), group(at, 0), ep), everywhere)


class Ranks:
    def __init__(
        self,
        folder,
        kernels="cpu",
        dtype="float32",
        page_size=4,
        quantization=None,
        pool="auto",
        model_impl="auto",
        context_length=None,
        **shape,
    ):
        config, self.places = read_config(folder, None, context_length), places(**shape)
        load = partial(
            load_model, folder, config, dtype, pool, kernels, 1, quantization=quantization, model_impl=model_impl
        )
        # The ranks check an FP8 pool's range, and transformers' layers, together. So they must load at the same time.
        together = pool == "fp8" or resolve_model_impl(config["model_type"], model_impl) == "transformers"
        self.models = each(load, self.places) if together else list(map(load, self.places))
        self._size = len(self.places) // self.places[0].dp_group.size
        decoders = [model.decoder for model in self.models[: self._size]]
        pages, tp = SEQUENCES * pages_for(LONGEST, page_size), self.places[0].tp_group.size
        components = components_of(spec for decoder in decoders for spec in decoder.state_specs())
        stages = tuple(decoder.local_layers.start for decoder in decoders[::tp])
        self.layout = StateLayout(
            components, self.models[0].pool_dtype, page_size, (pages, pages, 2 * SEQUENCES), tp, stages
        )
        self.pools = [StatePool(self.layout, rank % self._size) for rank in range(len(self.places))]
        limits = BatchLimits(SEQUENCES * LONGEST, SEQUENCES, pages, LONGEST)
        self._forwards = [
            compiled_forward(model.decoder, pool, limits) for model, pool in zip(self.models, self.pools, strict=True)
        ]

    def logprobs(self, prompts, chunks=(19, 1, 1, 7)):
        """For each prompt, {length: logprobs of the next token} after each chunk. Replicas take prompts in turn.

        All that a step has no right to read is NaN, and each step goes on from its snapshot of the one before.
        """
        size, replicas, rng = self.layout.page_size, len(self.places) // self._size, random.Random(0)
        free = rng.sample(range(self.layout.pages[0]), self.layout.pages[0])
        tables = [[free.pop() for _ in range(pages_for(len(prompt), size))] for prompt in prompts]
        done, results = [0] * len(prompts), [{} for _ in prompts]
        for pool in self.pools:
            pool.bytes[:] = 0xFF
            for index in range(len(prompts)):
                pool.zero_page(CacheGroup.RECURRENT, index)
        for turn in range(2 * LONGEST):
            runs = [
                (index, done[index], min(len(prompt), done[index] + chunks[(turn + index) % len(chunks)]))
                for index, prompt in enumerate(prompts)
                if done[index] < len(prompt)
            ]
            if not runs:
                break
            by_replica = [[run for run in runs if run[0] % replicas == replica] for replica in range(replicas)]
            batches = [self._batch(own, prompts, tables) for own in by_replica]
            logits = each(partial(self._step, batches), range(len(self.places)))
            for replica, own in enumerate(by_replica):
                rows = logits[(replica + 1) * self._size - self.layout.tp_size]
                for (index, start, stop), row in zip(own, rows, strict=True):
                    results[index][stop], done[index] = row.log_softmax(0), stop
                    if (
                        stop - start > 2
                        and CacheGroup.RECURRENT in self.layout.cache_groups
                        and stop < len(prompts[index])
                    ):
                        done[index] -= 1
                    for pool in self.pools[replica * self._size :][: self._size]:
                        self._forget(pool, index, tables[index], done[index], rewind=done[index] < stop)
        return results

    def _step(self, batches, rank):
        return self._forwards[rank](batches[rank // self._size], None)

    def _forget(self, pool, index, table, done, rewind):
        if rewind:
            pool.copy_page(CacheGroup.RECURRENT, SEQUENCES + index, index)
        for number, component in enumerate(self.layout.components):
            for token in range(done - component.state.window + 1 if component.state.window else 0):
                page, offset = divmod(token, self.layout.page_size)
                pool.component(number)[:, table[page], :, :, offset] = torch.nan

    def _batch(self, runs, prompts, tables):
        size, columns = self.layout.page_size, ForwardBatch(*([] for _ in ForwardBatch._fields))
        columns.query_start_loc.append(0)
        for index, start, stop in runs:
            table, first = tables[index], max(0, start - self.layout.window + 1) // size
            columns.input_ids.extend(prompts[index][start:stop])
            columns.positions.extend(range(start, stop))
            for slots in (columns.slot_mapping, columns.window_slot_mapping):
                slots.extend(table[at // size] * size + at % size for at in range(start, stop))
            columns.query_start_loc.append(len(columns.input_ids))
            columns.seq_lens.append(stop)
            columns.logits_indices.append(len(columns.input_ids) - 1)
            columns.page_table_starts.append(len(columns.page_table))
            columns.page_table.extend(table[: pages_for(stop, size)])
            columns.window_page_table_starts.append(len(columns.window_page_table) - first)
            columns.window_page_table.extend(table[first : pages_for(stop, size)])
            columns.state_pages.append(index)
            columns.snapshot_pages.append(SEQUENCES + index if stop - start > 2 else -1)
            columns.snapshot_rows.append(max(1, stop - start - 1))
            columns.draft_state_pages.extend([-1] * (stop - start))
        return ForwardBatch(*(torch.tensor(column, dtype=torch.int32) for column in columns))


def assert_matches(ranks, oracle, prompts, atol=1e-3):
    for prompt, rows in zip(prompts, ranks.logprobs(prompts), strict=True):
        with torch.no_grad():
            expected = oracle.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        for length, row in rows.items():
            torch.testing.assert_close(
                row, expected[length - 1], atol=atol, rtol=0, msg=lambda m, n=length: f"{n}: {m}"
            )
