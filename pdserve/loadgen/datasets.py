"""The workloads that `--dataset-name` names. Each field of `Dataset` is a flag."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec

from pdserve.config import flag
from pdserve.errors import StartupError
from pdserve.loadgen.records import bad_line, records
from pdserve.loadgen.workload import BenchRequest, RandomTokens, poisson

log = logging.getLogger(__name__)

NAMES = ("random-ids", "random", "sharegpt", "generated-shared-prefix", "mooncake")
TEXT_DATASETS = ("random", "sharegpt")
BLOCK_TOKENS = 512  # that one hash of a trace stands for
MAX_TOKENS = 1 << 24
# Scopes of the flags
ALL = " ".join(NAMES)
RANDOM = "random random-ids"
PREFIX = "generated-shared-prefix"

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Dataset:
    """A workload's flags. The scope of each lists the datasets that read it."""

    dataset_name: str = flag(
        None, NAMES, "the workload (default: random-ids, or sharegpt with --dataset-path)", scope=ALL
    )
    dataset_path: str | None = flag(
        None, "file", "ShareGPT's conversations, or a trace", scope="random sharegpt mooncake"
    )
    num_prompts: int = flag(1000, "many", "requests in a run", scope=f"{RANDOM} sharegpt mooncake")
    seed: int = flag(1, "integer", "of the lengths, the prompts and the arrivals", scope=ALL)
    random_input_len: int = flag(1024, "many", "the longest prompt", scope=RANDOM)
    random_output_len: int = flag(1024, "many", "the longest answer", scope=RANDOM)
    random_range_ratio: float = flag(0.0, "share", "the shortest as a share of the longest", scope=RANDOM)
    sharegpt_output_len: int | None = flag(
        None, "many", "tokens in each answer (default: as recorded)", scope="sharegpt"
    )
    sharegpt_context_len: int | None = flag(None, "many", "skip longer pairs of prompt and answer", scope="sharegpt")
    gsp_num_groups: int = flag(64, "many", "system prompts", scope=PREFIX)
    gsp_prompts_per_group: int = flag(16, "many", "questions after each", scope=PREFIX)
    gsp_system_prompt_len: int = flag(2048, "many", "tokens in a system prompt", scope=PREFIX)
    gsp_question_len: int = flag(128, "many", "tokens in a question", scope=PREFIX)
    gsp_output_len: int = flag(256, "many", "tokens in an answer", scope=PREFIX)
    time_scale: float = flag(1.0, "factor", "multiplies a trace's times, so 2 is half its rate", scope="mooncake")
    length_scale: float = flag(1.0, "factor", "multiplies a trace's lengths", scope="mooncake")
    output_scale: float | None = flag(None, "factor", "the same for answers alone", scope="mooncake")

    def items(self, encode: Encode | None = None) -> list[BenchRequest]:
        """The requests. A trace has its own times, and others come at about one a second.

        Those of `TEXT_DATASETS` need `encode`, which tokenizes a text.
        """
        if self.dataset_name == "mooncake":
            items = self._trace()
        else:
            rng = Random(self.seed)
            if self.dataset_name == PREFIX:
                return poisson(self._shared_prefixes(rng), self.seed)
            generate = self._sharegpt if self.dataset_name == "sharegpt" else self._random
            items = poisson(islice(generate(rng, encode), self.num_prompts), self.seed)
        if not items:
            raise StartupError(f"{self.dataset_path} has no request that can be used")
        if len(items) < self.num_prompts:
            log.warning("%s has only %d requests that can be used", self.dataset_path, len(items))
        return items

    def _random(self, rng: Random, encode: Encode | None) -> Iterator[BenchRequest]:
        def length(longest: int) -> int:
            return rng.randint(max(1, int(longest * self.random_range_ratio)), longest)

        lengths = [(length(self.random_input_len), length(self.random_output_len)) for _ in range(self.num_prompts)]
        if self.dataset_name == "random-ids":
            return (BenchRequest((RandomTokens(key, prompt),), answer) for key, (prompt, answer) in enumerate(lengths))
        texts = (question for question, _ in self._conversations(rng, encode))
        return (
            BenchRequest((list(islice(cycle(text), prompt)),), answer)
            for text, (prompt, answer) in zip(texts, lengths, strict=False)
        )

    def _sharegpt(self, rng: Random, encode: Encode | None) -> Iterator[BenchRequest]:
        for question, recorded in self._conversations(rng, encode):
            answer = self.sharegpt_output_len or len(recorded)
            if len(question) + answer <= (self.sharegpt_context_len or MAX_TOKENS):
                yield BenchRequest((question,), answer)

    def _conversations(self, rng: Random, encode: Encode | None) -> Iterator[tuple[list[int], list[int]]]:
        """The first two turns of each after any system prompt, in a random order."""
        assert encode is not None
        chats = (chat.turns for _, chat in records(self._path, _ShareGptRecord))
        spoken = ([turn.value for turn in turns if turn.speaker != "system"][:2] for turns in chats)
        pairs = [pair for pair in spoken if len(pair) == 2]
        rng.shuffle(pairs)
        for pair in pairs:
            question, answer = (encode(text.encode(errors="replace").decode()) for text in pair)
            if min(len(question), len(answer)) >= 2:
                yield question, answer

    def _shared_prefixes(self, rng: Random) -> list[BenchRequest]:
        groups = self.gsp_num_groups
        count = self.gsp_num_groups * self.gsp_prompts_per_group
        if count > MAX_TOKENS:
            raise StartupError(f"--gsp-num-groups times --gsp-prompts-per-group is over {MAX_TOKENS:,}")
        return [
            BenchRequest(
                (
                    RandomTokens(index % groups, self.gsp_system_prompt_len),
                    RandomTokens(groups + index, self.gsp_question_len),
                ),
                self.gsp_output_len,
            )
            for index in rng.sample(range(count), count)
        ]

    def _trace(self) -> list[BenchRequest]:
        rows = []
        for line, row in records(self._path, _TraceRecord):
            if len(row.hash_ids) < row.input_length // BLOCK_TOKENS:
                problem = (
                    f"{row.input_length} tokens need a hash for each {BLOCK_TOKENS}, not {len(row.hash_ids)} in all"
                )
                raise bad_line(self._path, line, problem)
            if max(row.input_length * self.length_scale, row.output_length * self._output_scale) > MAX_TOKENS:
                raise bad_line(self._path, line, f"a length is over {MAX_TOKENS:,} tokens")
            rows.append(row)
        rows = sorted(rows, key=lambda row: row.timestamp)[: self.num_prompts]
        return [self._replayed(row, index, rows[0].timestamp) for index, row in enumerate(rows)]

    def _replayed(self, row: "_TraceRecord", index: int, start: float) -> BenchRequest:
        """A trace's request. Blocks end at the same places in every prompt, so what was shared is so at any scale."""
        total = max(1, round(row.input_length * self.length_scale))
        parts = []
        done = 0
        for number, key in enumerate([*row.hash_ids, -1 - index], 1):  # a last, partial block may have no hash
            if (end := min(total, round(number * BLOCK_TOKENS * self.length_scale))) > done:
                parts.append(RandomTokens(key, end - done))
                done = end
        answer = max(1, round(row.output_length * self._output_scale))
        return BenchRequest(
            tuple(parts) or (RandomTokens(-1 - index, 1),), answer, (row.timestamp - start) / 1000 * self.time_scale
        )

    @property
    def _output_scale(self) -> float:
        return self.output_scale or self.length_scale

    @property
    def _path(self) -> Path:
        if self.dataset_path is None:
            wanted = "a trace in Mooncake's format" if self.dataset_name == "mooncake" else "ShareGPT's conversations"
            raise StartupError(f"--dataset-name {self.dataset_name} needs {wanted} in --dataset-path")
        return Path(self.dataset_path).expanduser()


class _ShareGptTurn(msgspec.Struct, rename={"speaker": "from"}):
    value: str
    speaker: str = ""


class _ShareGptRecord(msgspec.Struct):
    conversations: list[_ShareGptTurn] | None = None
    conversation: list[_ShareGptTurn] | None = None

    def __post_init__(self) -> None:
        if self.conversations is None and self.conversation is None:
            raise ValueError("it has no `conversations`. For a trace, pass --dataset-name mooncake.")

    @property
    def turns(self) -> list[_ShareGptTurn]:
        return self.conversations or self.conversation or []


class _TraceRecord(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
    hash_ids: list[int]
