"""Another framework's agent against a real model, through recorded HTTP."""

import eventgraph
from eventgraph import Engine
from eventgraph.debug import replay
from eventgraph.integrations.http import client
from eventgraph.models import model_calls
from tests.live.weather import INSTRUCTIONS, QUESTION


def test_a_langchain_agent_pauses_goes_on_and_replays(live_options, db, monkeypatch):
    for name in "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2":
        monkeypatch.setenv(name, "false")
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return "Sunny, 21 C" if eventgraph.interrupt(city) else "Unknown"

    def forecaster(instructions):
        agent = create_agent(model, tools=[get_weather], system_prompt=instructions)

        @eventgraph.workflow
        def forecast(question: str) -> str:
            return agent.invoke({"messages": question})["messages"][-1].content

        return forecast

    with client() as http:
        model = ChatOpenAI(
            model=live_options["model"],
            base_url=live_options["base_url"],
            api_key=live_options["api_key"] or "none",
            http_client=http,
            temperature=0,
            max_tokens=64,
            streaming=True,
            stream_usage=True,
        )
        with Engine(forecaster(INSTRUCTIONS), db) as engine:
            asked = engine.run({"question": QUESTION}, thread="t")
        assert "Paris" in asked.interrupt_value
        with Engine(forecaster(INSTRUCTIONS), db) as engine:
            answer = engine.resume(asked, True).values["result"]
            _, last = model_calls(engine.log, "t")
        assert "21" in answer
        assert last.reply.message.content == answer
        assert last.reply.usage.total_tokens > 0
        assert replay(forecaster(INSTRUCTIONS), db, "t").ok
        assert replay(forecaster("Be terse."), db, "t").divergence.kind == "model_request"
