import pytest

from pdserve.api.input import limits
from pdserve.api.input.bodies import SamplingFields
from pdserve.api.input.cost import RequestCost
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.sampling import make_sampling_params
from pdserve.errors import RequestError
from pdserve.ipc.messages import EngineInfo

CONTEXT = 1 << 20


def admit(prompts=1, length=10, n=1, tokens=None, *, role="decode", context=CONTEXT, **fields):
    """The most new tokens that each prompt gets."""
    defaults = {"default_max_tokens": None, "min_tokens": None, "seed": None, "top_logprobs": None}
    input = GenerateInput(prompt="", sampling=SamplingFields(n=n), max_tokens=tokens, **defaults | fields)
    engine = EngineInfo(50_000, context, context, transfers_kv=True)
    cost = RequestCost([input] * prompts)
    params = make_sampling_params(input, length, engine, role, set())
    (most,) = {cost.charge(input, length, params).max_new_tokens for _ in range(prompts)}
    return most


@pytest.mark.parametrize("role", ["prefill", "decode", "colocated"])
@pytest.mark.parametrize(
    ("body", "product"),
    [
        ({"n": 64, "tokens": 150, "top_logprobs": 128, "logprob_ids": range(1024)}, "the logprobs of each token"),
        ({"n": 64, "top_logprobs": 128, "logprob_ids": range(1024)}, "the logprobs of each token"),
        ({"n": 128, "top_logprobs": 20, "min_tokens": 2000}, "the logprobs of each token"),
        ({"prompts": 32, "n": 128, "tokens": 8000}, "prompts times choices times new tokens"),
        ({"prompts": 33, "n": 128, "tokens": 1}, "prompts times choices"),
        ({"prompts": 50, "length": 100_000, "tokens": 1}, "the tokens of all prompts"),
        ({"prompts": 2, "length": 100_000, "n": 128, "tokens": 1}, "the tokens of all prompts times choices"),
        (
            {"prompts": 99, "length": 999, "tokens": 1, "top_logprobs": 20, "prompt_logprobs_start": 0},
            "prompt logprobs",
        ),
    ],
)
def test_every_role_refuses_a_product_that_is_too_large_and_names_it(body, product, role):
    with pytest.raises(RequestError, match=f"{product}.* must not exceed .*fewer") as raised:
        admit(role=role, **body)
    assert raised.value.failure.status == 400


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({}, CONTEXT - 10),
        ({"top_logprobs": 20, "context": 131072}, 131072 - 10),
        ({"n": 128, "tokens": 8000}, 8000),
        ({"n": 128, "tokens": 200, "top_logprobs": 128}, 200),
        ({"prompts": 4096, "default_max_tokens": 16, "top_logprobs": 20}, 16),
        ({"prompts": 128, "length": 2048, "tokens": 1, "top_logprobs": 1, "prompt_logprobs_start": 0}, 1),
    ],
)
def test_ordinary_requests_keep_their_length(body, tokens):
    assert admit(**body) == tokens


def test_a_length_that_the_client_left_open_is_cut_to_the_bound():
    assert admit(top_logprobs=20) == limits.MAX_LOGPROBS // 21
    assert admit(prompts=2, n=128) == limits.MAX_NEW_TOKENS // 256
    assert admit(n=128, top_logprobs=20, default_max_tokens=32768) == limits.MAX_LOGPROBS // (128 * 21)
    assert admit(top_logprobs=20, role="prefill") == 1
