"""Tool loops with LangChain's agent."""

from functools import partial

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from task import KEY, MAX_TOKENS, MODEL, QUESTION, URL, get_temperature


@wrap_model_call
def call_the_tool_first(request, handler):
    is_first = len(request.messages) == 1
    return handler(request.override(tool_choice="get_temperature") if is_first else request)


def loop(model_class, *, stream, **options):
    model = model_class(
        model=MODEL, api_key=KEY, temperature=0, max_tokens=MAX_TOKENS, max_retries=0, streaming=stream, **options
    )
    agent = create_agent(model, [get_temperature], middleware=[call_the_tool_first])
    _, call, result, answer = agent.invoke({"messages": [QUESTION]}, {"recursion_limit": 4})["messages"]
    assert [each["id"] for each in call.tool_calls] == [result.tool_call_id]
    return answer.text


openai_loop = partial(loop, ChatOpenAI, base_url=f"{URL}/v1")
WAYS = {
    "chat": openai_loop,
    "responses": partial(openai_loop, use_responses_api=True),
    "previous_response_id": partial(openai_loop, use_responses_api=True, use_previous_response_id=True),
    "messages": partial(loop, ChatAnthropic, base_url=URL),
}
