"""Runs in the frameworks' own environment: a tool loop that ends in a typed answer, on each API that one speaks."""

import sys
from typing import Literal

from pydantic import BaseModel

framework, url = sys.argv[1:]
QUESTION, asked = "What is the weather in Oslo?", []


class Report(BaseModel):
    sky: Literal["rain", "sun"]


def weather(city: Literal["Oslo", "Rome"]) -> str:
    """The weather in a city."""
    asked.append(city)
    return "rain"


def openai_agents():
    import agents
    import openai

    agents.set_tracing_disabled(True)
    for kind in agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel:
        model = kind("m", openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
        settings = agents.ModelSettings(tool_choice="required", temperature=0, parallel_tool_calls=False)
        tools = [agents.function_tool(weather, is_enabled=lambda *_: not asked)]  # a small model would ask for ever
        agent = agents.Agent("a", model=model, tools=tools, output_type=Report, model_settings=settings)
        yield agents.Runner.run_sync(agent, QUESTION).final_output


def pydantic_ai():
    from pydantic_ai import Agent, Tool
    from pydantic_ai.capabilities import PrepareOutputTools
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def until_asked(_, tool):
        return None if asked else tool

    async def once_asked(_, tools):
        return tools if asked else []

    ours = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
    for model in (
        OpenAIChatModel("m", provider=ours),
        OpenAIResponsesModel("m", provider=ours),
        AnthropicModel("m", provider=AnthropicProvider(base_url=url, api_key="none")),
    ):
        agent = Agent(
            model,
            output_type=Report,
            system_prompt=["Be brief.", "Use the tools."],
            tools=[Tool(weather, prepare=until_asked)],
            capabilities=[PrepareOutputTools(once_asked)],
            model_settings={"temperature": 0, "parallel_tool_calls": False},
        )
        yield agent.run_sync(QUESTION).output


def langchain():
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    for responses in False, True:
        model = ChatOpenAI(model="m", base_url=f"{url}/v1", api_key="none", temperature=0, use_responses_api=responses)
        said = model.bind_tools([weather], tool_choice="weather", parallel_tool_calls=False).invoke(QUESTION)
        (call,) = said.tool_calls
        history = [HumanMessage(QUESTION), said, ToolMessage(weather(**call["args"]), tool_call_id=call["id"])]
        yield model.with_structured_output(Report).invoke(history)


for report in globals()[framework]():
    assert isinstance(report, Report) and asked
    asked.clear()
    print("passed")
