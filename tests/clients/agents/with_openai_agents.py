"""Tool loops with OpenAI's Agents SDK."""

import asyncio
from functools import partial

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI
from task import KEY, MAX_TOKENS, MODEL, QUESTION, URL, get_temperature


async def run_agent(model_class, *, stream=False, **options):
    async with AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0) as client:
        # The runner drops this tool_choice once the tool has run.
        settings = ModelSettings(temperature=0, max_tokens=MAX_TOKENS, tool_choice="get_temperature")
        tools = [function_tool(get_temperature)]
        agent = Agent(name="forecaster", model=model_class(MODEL, client), model_settings=settings, tools=tools)
        if not stream:
            result = await Runner.run(agent, QUESTION, max_turns=2, **options)
            return result.final_output
        result = Runner.run_streamed(agent, QUESTION, max_turns=2, **options)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == result.final_output
        return result.final_output


def loop(model_class, **options):
    return asyncio.run(run_agent(model_class, **options))


WAYS = {
    "chat": partial(loop, OpenAIChatCompletionsModel),
    "responses": partial(loop, OpenAIResponsesModel),
    "previous_response_id": partial(loop, OpenAIResponsesModel, auto_previous_response_id=True),
}
