import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from pdserve.api.input.bodies import ChatBody, CommonFields, CompletionBody

CHANGE_NO_ANSWER = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}


@pytest.mark.parametrize(("theirs", "ours"), [(ChatParams, ChatBody), (CompletionParams, CompletionBody)])
def test_every_field_of_the_openai_client_is_honoured_or_refused(theirs, ours):
    assert set(theirs.__annotations__) - CHANGE_NO_ANSWER <= {*ours.__struct_fields__, *CommonFields.__struct_fields__}
