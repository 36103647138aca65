"""The agents whose runs against a real model are kept in `fixtures/live/weather.db`.

To record them again, run the live tests with `EVENTGRAPH_LIVE_RECORD=1`.
"""

from eventgraph.agents import create_plan_execute_graph, create_react_graph
from eventgraph.models import OpenAIProvider, Settings

QUESTION = "What is the weather in Paris?"
OBJECTIVE = "Look up the weather in Paris."
INSTRUCTIONS = "You are a helpful assistant."
SETTINGS = Settings(temperature=0, max_tokens=64)


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "Sunny, 21 C"


def react_graph(provider, instructions=INSTRUCTIONS):
    return create_react_graph(provider, [get_weather], instructions=instructions)


def plan_execute_graph(provider):
    return create_plan_execute_graph(
        provider,
        [get_weather],
        planner_prompt="You plan. Reply with only a JSON array of tasks, "
        'such as ["Call get_weather for Rome"].',
        executor_prompt=INSTRUCTIONS,
        responder_prompt="Answer the objective in one sentence, from the results.",
    )


# It prepares the same requests as the recorded provider did. A replay sends none of them.
_provider = OpenAIProvider(
    base_url="http://127.0.0.1:8080/v1", model="local", api_key="", settings=SETTINGS
)
react = react_graph(_provider)
"""Made the threads `react-openai` and `react-anthropic`."""
plan_execute = plan_execute_graph(_provider)
"""Made the thread `plan-execute`."""
