"""Has one framework's agent ask for the weather, through one API. It runs in the environment beside it.

Usage: frameworks.py URL FRAMEWORK API. It prints, as JSON, the cities that the tool was called with and the answer,
first for a whole reply and then for a stream.
"""

import asyncio
import json
import sys

URL, FRAMEWORK, API = sys.argv[1:]
OPENAI = {"base_url": f"{URL}/v1", "api_key": "any"}
QUESTION = "#weather"
cities: list[str] = []


def weather(city: str) -> str:
    """Tells the weather in a city."""
    cities.append(city)
    return "#result"


async def openai_agents(is_stream: bool) -> str:
    import agents
    import openai

    agents.set_tracing_disabled(True)
    kind = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}[API]
    model = kind("any", openai.AsyncOpenAI(**OPENAI))
    agent = agents.Agent(
        name="Forecaster", instructions="Be brief.", model=model, tools=[agents.function_tool(weather)]
    )
    if not is_stream:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(is_stream: bool) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if API == "messages":
        model = AnthropicModel("any", provider=AnthropicProvider(base_url=URL, api_key="any"))
    else:
        kind = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel}[API]
        model = kind("any", provider=OpenAIProvider(**OPENAI))
    agent = Agent(model, instructions="Be brief.", tools=[weather])
    if not is_stream:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


async def langchain(is_stream: bool) -> str:
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if API == "messages":
        model = ChatAnthropic(model="any", base_url=URL, api_key="any", streaming=is_stream)
    else:
        model = ChatOpenAI(model="any", use_responses_api=API == "responses", streaming=is_stream, **OPENAI)
    agent = create_agent(model, [weather], system_prompt="Be brief.")
    return (await agent.ainvoke({"messages": [("user", QUESTION)]}))["messages"][-1].text


async def main() -> None:
    run = {"openai-agents": openai_agents, "pydantic-ai": pydantic_ai, "langchain": langchain}[FRAMEWORK]
    results = []
    for is_stream in [False, True]:
        cities.clear()
        answer = await run(is_stream)
        results.append({"cities": cities.copy(), "answer": answer})
    print(json.dumps(results))


asyncio.run(main())
