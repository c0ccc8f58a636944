import json
from collections import Counter
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

from pdserve.errors import StartupError
from pdserve.loadgen.datasets import Dataset
from pdserve.loadgen.prompts import PromptMaker
from pdserve.loadgen.workload import paced, rate_of

WORDS = PromptMaker.from_common_words()
TRACE = [
    {"timestamp": 1000, "input_length": 1300, "output_length": 40, "hash_ids": [0, 1, 2]},
    {"timestamp": 1500, "input_length": 1600, "output_length": 0, "hash_ids": [0, 1, 3, 4]},
    {"timestamp": 4000, "input_length": 600, "output_length": 80, "hash_ids": [5]},
]
CHATS = [
    {"conversations": [{"from": "human", "value": "Zoë asks"}, {"from": "gpt", "value": "yes"}]},
    {"conversations": [{"from": "system", "value": "be brief"}, {"value": "why"}, {"value": "because"}]},
    {"conversations": [{"from": "human", "value": "unanswered"}]},
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(tmp_path, name, text, **settings):
    (path := tmp_path / "data").write_bytes(text.encode() if isinstance(text, str) else text)
    return Dataset(name, str(path), **settings).items(lambda words: list(words.encode()))


def tokens(item, salt=None):
    return WORDS.prompt(item, 1, salt)


def shared(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def test_random_lengths_fill_their_range_and_follow_the_seed():
    settings = {"num_prompts": 500, "random_input_len": 20, "random_output_len": 8, "random_range_ratio": 0.5}
    items = Dataset("random-ids", **settings).items()
    assert {len(tokens(item)) for item in items} == set(range(10, 21))
    assert {item.output_tokens for item in items} == set(range(4, 9))
    assert len({tuple(tokens(item)) for item in items}) == 500
    assert items == Dataset("random-ids", **settings).items() != Dataset("random-ids", seed=2, **settings).items()


def test_arrivals_are_poisson_at_exactly_the_rate():
    items = paced(Dataset("random-ids", num_prompts=4000).items(), 50)
    gaps = [b.due - a.due for a, b in pairwise(items)]
    assert rate_of(items) == pytest.approx(50)
    assert sum(gap > 1 / 50 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.02)
    assert rate_of(paced(items, float("inf"))) is None


def test_a_group_shares_its_system_prompt_and_nothing_else():
    sizes = {"gsp_num_groups": 3, "gsp_prompts_per_group": 4, "gsp_system_prompt_len": 30, "gsp_question_len": 9}
    prompts = [tuple(tokens(item)) for item in Dataset("generated-shared-prefix", **sizes).items()]
    assert list(Counter(prompt[:30] for prompt in prompts).values()) == [4, 4, 4]
    assert len({prompt[30:] for prompt in prompts}) == 12 and {len(prompt) for prompt in prompts} == {39}


@pytest.mark.parametrize(("scale", "lengths", "common"), [(1, [1300, 1600, 600], 1024), (0.1, [130, 160, 60], 102)])
def test_a_trace_keeps_its_shared_prefixes_and_its_rhythm_at_any_scale(tmp_path, scale, lengths, common):
    items = read(tmp_path, "mooncake", lines(TRACE), length_scale=scale, time_scale=2)
    first, second, third = prompts = [tokens(item, salt=7) for item in items]
    assert list(map(len, prompts)) == lengths
    assert shared(first, second) == common and shared(first, third) <= 3
    assert [(item.due, item.output_tokens) for item in items] == [(0, 40 * scale), (1, 1), (6, 80 * scale)]
    assert shared(first, tokens(items[0], salt=8)) < 3


def test_sharegpt_takes_the_first_question_and_the_length_of_its_answer(tmp_path):
    def pairs(name, **settings):
        items = read(tmp_path, name, json.dumps(CHATS, indent=1), **settings)
        return {(bytes(tokens(item)).decode(), item.output_tokens) for item in items}

    assert pairs("sharegpt") == {("Zoë asks", 3), ("why", 7)}
    assert pairs("sharegpt", sharegpt_output_len=5, sharegpt_context_len=8) == {("why", 5)}
    lengths = {"random_input_len": 7, "random_output_len": 2, "random_range_ratio": 1}
    assert pairs("random", **lengths) == {("Zoë as", 2), ("whywhyw", 2)}


@pytest.mark.parametrize(("name", "rows"), [("mooncake", TRACE), ("sharegpt", CHATS)])
def test_files_as_people_save_them_give_the_same_requests(tmp_path, name, rows):
    plain = lines(rows)
    for text in (
        "\ufeff" + plain.replace("\n", "\r\n\r\n"),
        "\n  " + plain.rstrip(),
        json.dumps(rows, indent=2),
        "\ufeff" + lines(rows[:1]) + "\ufeff" + lines(rows[1:]),
    ):
        assert read(tmp_path, name, text) == read(tmp_path, name, plain)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_dataset_in_another_encoding_is_refused_by_name(tmp_path, encoding):
    with pytest.raises(StartupError, match="data is not UTF-8"):
        read(tmp_path, "sharegpt", json.dumps(CHATS, ensure_ascii=False).encode(encoding))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"timestamp": 1, "input_length": 5', "not valid JSON"),
        ('{"timestamp": 1, "input_length": 5, "hash_ids": []}', "output_length"),
        ('{"timestamp": 1, "input_length": -5, "output_length": 1, "hash_ids": []}', "input_length"),
        ('{"timestamp": NaN, "input_length": 5, "output_length": 1, "hash_ids": []}', "timestamp"),
        ('{"timestamp": 1, "input_length": 5000, "output_length": 1, "hash_ids": [1]}', "a hash for each 512"),
        ('{"timestamp": 1, "input_length": 5, "output_length": 99999999999, "hash_ids": []}', "a length is over"),
        ("17", "object"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, bad, cause):
    with pytest.raises(StartupError, match=f"data, line 5: .*{cause}"):
        read(tmp_path, "mooncake", f"{lines(TRACE)}\n{bad}\n{lines(TRACE)}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no request"),
        (lines(TRACE), "line 1: .*--dataset-name mooncake"),
        (json.dumps(CHATS, indent=1)[:-1], "cut short"),
    ],
)
def test_a_file_that_holds_no_conversations_says_why(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        read(tmp_path, "sharegpt", text)


def test_a_prompt_as_text_has_exactly_its_length_in_tokens(smol, tiny):
    (item,) = Dataset("random-ids", num_prompts=1, random_input_len=3000, random_range_ratio=1).items()
    published, small = (Tokenizer.from_file(str(folder / "tokenizer.json")) for folder in (smol, tiny))
    for words, tokenizer in (
        (WORDS, published),
        (PromptMaker.from_tokenizer(published), published),
        (PromptMaker.from_tokenizer(small), small),
    ):
        text = words.text(words.prompt(item, 1, 5))
        assert len(tokenizer.encode(text, add_special_tokens=False)) == 3000
