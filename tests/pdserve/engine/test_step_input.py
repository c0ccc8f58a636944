"""Ranks are sent only what changed. What they make of that must equal a description of each step from scratch."""

import random
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import islice
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pdserve.engine.core import EngineCore
from pdserve.engine.executor import Executor
from pdserve.engine.loop import EngineLoop, Replica
from pdserve.engine.step_builder import StepInputBuilder
from pdserve.ipc.messages import Cancel, Pause
from pdserve.ipc.request import EngineRequest
from pdserve.kernels.forward_batch import COLUMNS, ForwardBatch
from pdserve.runner.commands import ForgetSequences, StepOutput, ToRank
from pdserve.runner.input_batch import InputBatch
from pdserve.runner.step_input import DrafterInput
from pdserve.sampling.logits_processors import Penalty
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken, SamplingParams, keyed_uniform
from pdserve.sampling.sampler import Sampler
from pdserve.scheduler import SchedulerOutput
from pdserve.state.layout import CacheGroup, Component, StateLayout, StateSpec
from tests.support.layouts import plain
from tests.support.needs import cases
from tests.support.simulation import Simulation, model

VOCAB = model.VOCAB
SETTINGS = [
    {},
    {"repetition_penalty": 2.0},
    {"frequency_penalty": 0.5, "temperature": 0.7},
    {"presence_penalty": 1.0, "repetition_penalty": 0.5, "logit_bias": ((3, 2.0), (5, -1.0))},
    {"logit_bias": ((4, 1.0),), "top_k": 3},
]
decode = msgspec.msgpack.Decoder(ToRank).decode


def describe(scheduler_output, page_size):
    """A step's columns, samples and prompt logprobs, from its sequences alone. A token not yet known is None."""
    columns = {name: [] for name in COLUMNS} | {"query_start_loc": [0]}
    samples, prompt_logprobs, futures = [], [], []
    for entry in scheduler_output.scheduled:
        sequence, positions = entry.sequence, range(entry.start, entry.stop)
        first_draft = entry.stop - len(entry.draft_token_ids)
        drafts = entry.draft_token_ids
        if sequence in scheduler_output.future_drafts:
            drafts = [partial(drawn_draft, sequence, depth) for depth in range(len(drafts))]
        token_ids = [*[*sequence.token_ids, None][:first_draft], *drafts]
        future = scheduler_output.future_tokens.get(sequence)
        if future is not None:
            futures.append(future)
        row_of = {position: len(columns["input_ids"]) + row for row, position in enumerate(positions)}
        columns["input_ids"] += token_ids[entry.start :]
        columns["positions"] += positions
        columns["query_start_loc"].append(len(columns["input_ids"]))
        columns["seq_lens"].append(entry.stop)
        for cache_group, table in sequence.page_tables.items():
            if cache_group is CacheGroup.RECURRENT:
                columns["state_pages"] += table.pages
                columns["draft_state_pages"] += [-1] * (first_draft - entry.start) + list(entry.draft_state_pages)
                columns["snapshot_pages"].append(entry.snapshot.page if entry.snapshot else -1)
                columns["snapshot_rows"].append(
                    (entry.snapshot.num_tokens if entry.snapshot else entry.stop) - entry.start
                )
                continue
            prefix = "window_" if cache_group is CacheGroup.WINDOW else ""
            columns[f"{prefix}page_table_starts"].append(len(columns[f"{prefix}page_table"]) - table.start)
            columns[f"{prefix}page_table"] += table.pages
            for position in positions:
                page = table.pages[position // page_size - table.start]
                columns[f"{prefix}slot_mapping"].append(page * page_size + position % page_size)
        for position in scheduler_output.prompt_logprob_rows.get(sequence, ()):
            prompt_logprobs.append((len(columns["logits_indices"]), sequence.request.prompt[position + 1]))
            columns["logits_indices"].append(row_of[position])
        for length in range(first_draft, entry.stop + 1) if entry.choices else ():
            row = len(columns["logits_indices"])
            for choice in entry.choices:
                samples.append((sequence.request, sequence.seed, choice, row, token_ids[:length], future))
            columns["logits_indices"].append(row_of[length - 1])
    return SimpleNamespace(
        columns=columns,
        samples=samples,
        prompt_logprobs=prompt_logprobs,
        futures=futures,
        drafting=list(map(describe_drafting, scheduler_output.drafting)),
        draft_tables=[draft_tables(entry.sequence) for entry in scheduler_output.scheduled],
    )


def drawn_draft(sequence, depth):
    """A future draft, once the scheduler has learned it. It is -1 on the device if the drafter stopped before it."""
    return sequence.draft_token_ids[depth] if depth < len(sequence.draft_token_ids) else -1


def describe_drafting(entry):
    """The drafter's input tokens, its length after them, the number of drafts, and its pages."""
    tables = draft_tables(entry.sequence)
    token_ids = entry.sequence.token_ids[CacheGroup.HIDDEN in tables :]
    return token_ids[entry.start : entry.stop], entry.stop, entry.num_drafts, tables


def draft_tables(sequence):
    tables = sequence.draft_state.page_tables if sequence.draft_state else {}
    return {cache_group: list(table.pages) for cache_group, table in tables.items()}


def processed(logits, request, token_ids):
    """One row of logits after the penalties and the bias."""
    params, logits = request.params, logits.copy()
    for token in set(token_ids):
        penalty = params.repetition_penalty
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token, count in Counter(token_ids[len(request.prompt) :]).items():
        logits[token] -= count * params.frequency_penalty + params.presence_penalty
    for token, bias in PACKED_LOGPROB.iter_unpack(params.packed_bias):
        logits[token] += bias
    if len(token_ids) - len(request.prompt) < params.min_new_tokens:
        logits[list(params.stop_token_ids)] = -np.inf
    return logits


class CheckingRank:
    """A rank's real input batch and sampler, which get their commands as bytes. It notes what the kernels would get."""

    LOGITS = np.random.default_rng(0).standard_normal((160, VOCAB), np.float32)

    def __init__(self, page_size, seen):
        self.input_batch, self.seen = InputBatch(page_size), seen
        self.sampler = Sampler(SimpleNamespace(device=torch.device("cpu"), sample=self._kernel), max_rows=6)
        self._last_tokens, self.last_drafts = [], []

    def forget(self, seq_ids):
        self.input_batch.forget(seq_ids)
        self.sampler.forget(seq_ids)

    def assert_empty(self):
        assert not any(self.input_batch.page_tables.values())
        assert not self.sampler.sequences
        assert not any(len(each.history) for each in self.sampler.processors if isinstance(each, Penalty))

    def run(self, step, expected, tokens):
        """`tokens` are what the step is to have sampled."""
        self.forget(step.released)
        self.input_batch.update(step.page_table_updates)
        columns = self.input_batch.build(step)
        for row, sample_index in step.future_tokens:
            columns.input_ids[row] = self._last_tokens[sample_index]
        for row, index, depth in step.future_drafts:
            columns.input_ids[row] = [*self.last_drafts[index], *[-1] * (depth + 1)][depth]
        futures = iter(expected.futures)
        input_ids = [
            self._last_tokens[next(futures)] if each is None else each for each in expected.columns["input_ids"]
        ]
        input_ids = [each() if callable(each) else each for each in input_ids]
        assert {name: list(column) for name, column in columns._asdict().items()} == expected.columns | {
            "input_ids": input_ids
        }
        self._check_drafter(step, expected)
        if step.sampling is not None:
            self._check_sampling(step.sampling, columns, expected)
        self._last_tokens = [token.id for token in tokens]
        self.seen["tokens known only to the device"] += len(step.future_tokens)
        self.seen["snapshots"] += len(step.snapshots)
        self.seen["windows that slide"] += any(each.start for each in step.page_table_updates)
        self.seen["empty steps"] += not step.seq_ids and not step.drafter

    def _check_drafter(self, step, expected):
        def tables_of(seq_id):
            by_group = self.input_batch.page_tables.items()
            return {group: list(each[seq_id].pages) for group, each in by_group if group.is_draft and seq_id in each}

        drafter = step.drafter or DrafterInput()
        input_ids = iter(drafter.input_ids)
        entries = zip(drafter.seq_ids, drafter.query_lens, drafter.seq_lens, drafter.num_drafts, strict=True)
        drafting = [(list(islice(input_ids, rows)), *counts, tables_of(seq_id)) for seq_id, rows, *counts in entries]
        assert drafting == expected.drafting
        assert list(map(tables_of, step.seq_ids)) == expected.draft_tables

    def _check_sampling(self, sampling, columns, expected):
        scored = [
            (each.logits_row + at, token)
            for each in sampling.prompt_logprobs
            for at, token in enumerate(each.token_ids)
        ]
        assert scored == expected.prompt_logprobs
        self._rows, self._settings = [], []
        batch = ForwardBatch(*(torch.from_numpy(np.array(column, np.int32)) for column in columns))
        self.sampler.sample(torch.from_numpy(self.LOGITS[: len(columns.logits_indices)]), sampling, batch)
        for row, settings, sample in zip(self._rows, self._settings, expected.samples, strict=True):
            request, seed, choice, logits_row, token_ids, future = sample
            token_ids = [max(0, each()) if callable(each) else each for each in token_ids]
            if future is not None:
                token_ids = [*token_ids[:-1], max(0, self._last_tokens[future])]
            params, uniform = request.params, keyed_uniform(seed, choice, len(token_ids))
            assert settings == [params.temperature, params.top_k, params.top_p, params.min_p, uniform]
            assert np.array_equal(row, processed(self.LOGITS[logits_row], request, token_ids))
        self.seen["prompt logprobs"] += len(scored)
        self.seen["several choices"] += max(sampling.num_choices, default=0) > 1
        self.seen["histories with output"] += any(
            len(each.history) > each.num_prompt_tokens for each in sampling.new_sequences
        )

    def _kernel(self, logits, settings, _masks):
        self._rows += list(logits.numpy().copy())
        self._settings += settings.tolist()
        return torch.zeros(len(logits), dtype=torch.int32)


@pytest.mark.parametrize("seeds", cases(range(20), rest=[range(20, 500)]), ids=str)
def test_ranks_follow_every_step_through_hand_overs_migrations_preemptions_and_faults(monkeypatch, seeds):
    """The simulation has cores with overlapped steps, pipeline stages, every cache group and every proposer."""
    seen = Counter()
    followers = {}
    handle_command, schedule, update = EngineCore.handle_command, EngineCore.schedule, EngineCore.update_from_output

    def handle_with_penalties(core, command, now):
        if isinstance(command, EngineRequest):  # the same on every worker that gets this prompt
            command = replace(command, params=replace(command.params, **SETTINGS[sum(command.prompt) % len(SETTINGS)]))
            seen["migrations"] += command.migration is not None
        seen["pauses"] += isinstance(command, Pause)
        handle_command(core, command, now)

    def schedule_and_send(core, now):
        page_size = core._layout.page_size
        if core not in followers:
            followers[core] = StepInputBuilder(), CheckingRank(page_size, seen), deque()
        builder, _, in_flight = followers[core]
        if scheduler_output := schedule(core, now):
            in_flight.append((builder.build(scheduler_output), describe(scheduler_output, page_size)))
            seen["pipelined steps"] += len(in_flight) > 1 and len(core._layout.stages) > 1
            seen["preempted sequences"] += any(each.sequence.num_preemptions for each in scheduler_output.scheduled)
        return scheduler_output

    def run_and_update(core, scheduler_output, tokens, *rest):
        _, rank, in_flight = followers[core]
        step, expected = in_flight.popleft()
        seen["drafts under a penalty"] += len(step.sampling.accepted_drafts)
        seen["steps that only draft"] += step.drafter_only
        seen["heads"] += any(CacheGroup.HIDDEN in tables for tables in expected.draft_tables)
        rank.run(decode(msgspec.msgpack.encode(step)), expected, tokens)  # late, so the input must not have changed
        seen["drafts known only to the device"] += len(step.future_drafts)
        *_, rank.last_drafts = rest
        update(core, scheduler_output, tokens, *rest)

    monkeypatch.setattr(EngineCore, "handle_command", handle_with_penalties)
    monkeypatch.setattr(EngineCore, "schedule", schedule_and_send)
    monkeypatch.setattr(EngineCore, "update_from_output", run_and_update)
    for seed in seeds:
        Simulation(seed).run()
        for core, (builder, rank, in_flight) in followers.items():
            if not (in_flight or core.scheduler.running or core.scheduler.reserved):  # it has not crashed at work
                rank.forget(builder.take_released())
                rank.assert_empty()
        followers.clear()
    assert set(+seen) == set(seen) - {"empty steps", "prompt logprobs"}


class QueuedRank:
    """Takes commands as an executor's rank, and carries them out when the test says so."""

    def __init__(self, page_size, seen):
        self.rank, self.commands, self.expected = CheckingRank(page_size, seen), deque(), deque()

    def submit(self, command, on_reply=None):
        self.commands.append((command, on_reply))

    def run_next(self, tokens_for):
        command, on_reply = self.commands.popleft()
        command = decode(msgspec.msgpack.encode(command))
        if isinstance(command, ForgetSequences):
            self.rank.forget(command.seq_ids)
            return
        assert (command.sampling is None) == (on_reply is None)
        expected = self.expected.popleft() if command.seq_ids else describe(SchedulerOutput(), 1)
        self.rank.run(command, expected, tokens := tokens_for(expected))
        if on_reply is not None:
            rows = [len(each.token_ids) for each in command.sampling.prompt_logprobs]
            on_reply(StepOutput(tokens, [bytes(PACKED_LOGPROB.size * count) for count in rows]))


def hashed_tokens(expected):
    """The same on each rank, as if they had been broadcast."""
    return [SampledToken(hash((seed, choice, len(ids))) % 12) for _, seed, choice, _, ids, _ in expected.samples]


def describing(schedule, ranks, page_size, now):
    if scheduler_output := schedule(now):
        for rank in ranks:
            rank.expected.append(describe(scheduler_output, page_size))
    return scheduler_output


@pytest.mark.anyio
@pytest.mark.parametrize("seeds", cases(range(4), rest=[range(4, 100)]), ids=str)
async def test_replicas_in_lockstep_get_exact_steps_and_an_idle_one_forgets_every_sequence(monkeypatch, seeds):
    def reraise(error):
        raise error

    monkeypatch.setattr("pdserve.engine.loop.crash", reraise)
    seen = Counter()
    kinds = [{}, {"window": 5}, {"recurrent": True}]
    components = tuple(Component(StateSpec(str(layer), 1, 2, 1, **kind), (layer,)) for layer, kind in enumerate(kinds))
    for seed in seeds:
        rng = random.Random(seed)
        stages, overlap = [((0,), True), ((0, 1), False), ((0,), False)][seed % 3]
        layout = StateLayout(components, "float16", 4, (20, 20, 6), 1, stages)
        replicas, ranks = [], []
        for _ in range(2):
            core = EngineCore(
                layout, vocab_size=VOCAB, chunk_size=9, max_running=5, timeout=1e9, overlap=overlap, headroom=0
            )
            own = [QueuedRank(4, seen), QueuedRank(4, seen)]
            core.schedule = partial(describing, core.schedule, own, 4)
            replicas.append(Replica(core, Executor(own, sampler_index=1)))
            ranks += own
        loop = EngineLoop(replicas, lambda *_: None, None, lockstep=True)

        request_ids = list(range(10))
        while request_ids or any(rank.commands for rank in ranks):
            if busy := [rank for rank in ranks if rank.commands]:
                rng.choice(busy).run_next(hashed_tokens)
            if request_ids and rng.random() < 0.1:
                prompt = rng.choices(range(12), k=rng.randrange(2, 30))
                params = SamplingParams(
                    rng.randrange(1, 20),
                    min_new_tokens=rng.randrange(4),
                    num_choices=rng.choice([1, 1, 3, 8]),
                    stop_token_ids=(0,),
                    prompt_logprobs_from=rng.choice([None, None, 1]),
                    **rng.choice(SETTINGS),
                )
                with loop.event() as now:
                    core = rng.choice(replicas).core
                    core.handle_command(EngineRequest(request_ids.pop(), prompt, params, seed), now)
                    core.handle_command(Cancel(rng.randrange(30)), now)
        for rank in ranks:
            rank.rank.assert_empty()
        seen["preemptions"] += sum(replica.core.scheduler.counts["preemptions"] for replica in replicas)
    assert set(+seen) == set(seen)


def first_steps(requests, count):
    """The encoded inputs of the first steps. The requests have no state to compute, as if it had been handed over."""
    core = EngineCore(
        plain(page_size=16, pages=20_000), vocab_size=VOCAB, chunk_size=1 << 20, max_running=64, timeout=1e9
    )
    builder = StepInputBuilder()
    for request in requests:
        core.handle_command(replace(request, fake_transfer=True), 0.0)
    for _ in range(count):
        scheduler_output = core.schedule(0.0)
        yield msgspec.msgpack.encode(builder.build(scheduler_output))
        core.update_from_output(scheduler_output, [SampledToken(1)] * len(scheduler_output.scheduled), 0.0)


def test_a_decode_step_takes_a_few_bytes_for_each_sequence_however_long_it_is():
    params = SamplingParams(99, repetition_penalty=2, presence_penalty=1, logit_bias=((1, 1.0),))
    first, *later = first_steps([EngineRequest(index, [index] * 8000, params, 0) for index in range(16)], 20)
    assert len(first) > 16 * 8000
    assert max(map(len, later)) < 16 * 40


def test_a_bias_crosses_to_another_rank_once_for_all_the_sequences_that_have_it():
    long = SamplingParams(9, logit_bias=tuple((token, 1.0) for token in range(30_000)))
    params = [long] * 30 + [SamplingParams(9), SamplingParams(9, logit_bias=((1, 2.0),))]
    params += [replace(long, max_new_tokens=10 + index) for index in range(30)]
    first, second = first_steps([EngineRequest(index, [1], each, 0) for index, each in enumerate(params)], 2)
    assert len(first) + len(second) < 1.1 * len(long.packed_bias)
    sampling = decode(first).sampling
    biases = defaultdict(bytes, enumerate(sampling.logit_biases))
    assert [biases[each.logit_bias_index] for each in sampling.new_sequences] == [each.packed_bias for each in params]
