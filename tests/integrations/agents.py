"""One help desk, written as each of five libraries' own docs would write it.

Each builder takes a server's URL, the instructions and the two tools, and gives a workflow.
"""

import json
import os

import eventgraph
from eventgraph.integrations.http import async_client, client

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false"
)

KEY = "sk-not-a-real-key-0123456789"
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}


def on_openai(url, instructions, tools):
    from openai import OpenAI

    openai = OpenAI(base_url=url, api_key=KEY, http_client=client())
    by_name = {tool.__name__: tool for tool in tools}
    specs = [
        {"type": "function", "function": {"name": name, "parameters": ORDER}} for name in by_name
    ]

    @eventgraph.workflow
    def desk(question: str) -> str:
        messages = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": question},
        ]
        while True:
            completion = openai.chat.completions.create(model="m", messages=messages, tools=specs)
            messages.append(message := completion.choices[0].message)
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = by_name[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return desk


def on_anthropic(url, instructions, tools):
    from anthropic import Anthropic

    anthropic = Anthropic(base_url=url.removesuffix("/v1"), api_key=KEY, http_client=client())
    by_name = {tool.__name__: tool for tool in tools}
    specs = [{"name": name, "input_schema": ORDER} for name in by_name]

    @eventgraph.workflow
    def desk(question: str) -> str:
        messages = [{"role": "user", "content": question}]
        while True:
            with anthropic.messages.stream(
                model="m", max_tokens=256, system=instructions, messages=messages, tools=specs
            ) as stream:
                reply = stream.get_final_message()
            if reply.stop_reason != "tool_use":
                return reply.content[0].text
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": by_name[b.name](**b.input)}
                for b in reply.content
                if b.type == "tool_use"
            ]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})

    return desk


def on_pydantic_ai(url, instructions, tools):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from eventgraph.integrations.pydantic_ai import Durability

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, instructions=instructions, tools=tools, capabilities=[Durability()])

    @eventgraph.workflow
    async def desk(question: str) -> str:
        return (await agent.run(question)).output

    return desk


def on_openai_agents(url, instructions, tools):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    openai = AsyncOpenAI(base_url=url, api_key=KEY, http_client=async_client())
    agent = Agent(
        name="Desk",
        instructions=instructions,
        model=OpenAIResponsesModel("m", openai),
        tools=[function_tool(tool) for tool in tools],
    )

    @eventgraph.workflow
    async def desk(question: str) -> str:
        result = Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return desk


def on_langchain(url, instructions, tools):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url, api_key=KEY, http_client=client())
    agent = create_agent(model, tools=tools, system_prompt=instructions)

    @eventgraph.workflow
    def desk(question: str) -> str:
        state = agent.invoke({"messages": [{"role": "user", "content": question}]})
        return state["messages"][-1].text

    return desk


BUILDERS = {
    builder.__name__.removeprefix("on_"): builder
    for builder in (on_openai, on_anthropic, on_pydantic_ai, on_openai_agents, on_langchain)
}
