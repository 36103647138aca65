from typing import TypedDict

import pytest

from eventgraph import START, Graph, InvalidArgument
from eventgraph.models import Message, Request, as_provider, call_model, model_calls
from tests.models.servers import Says, error


class Answer(TypedDict):
    text: str


@pytest.mark.parametrize(
    ("vendor", "variable", "api"),
    [
        ("openai", "OPENAI_BASE_URL", "responses"),
        ("anthropic", "ANTHROPIC_BASE_URL", "messages"),
        ("ollama", "OLLAMA_HOST", "completions"),
    ],
)
def test_a_string_picks_the_model(server, open_engine, monkeypatch, vendor, variable, api):
    monkeypatch.setenv(variable, server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-secret")
    server.script.append(Says("Hello"))

    def ask(state, ctx):
        return {"text": call_model(ctx, f"{vendor}:hf.co/a:8b", "Hi").message.content}

    graph = Graph(Answer)
    graph.add_node("ask", ask)
    graph.add_edge(START, "ask")
    engine = open_engine(graph)
    assert engine.run({}, thread="t").values["text"] == "Hello"
    (request,), (call,) = server.requests, model_calls(engine.log, "t")
    assert (request.api, request.json["model"], call.reply.server) == (
        api,
        "hf.co/a:8b",
        server.url,
    )
    assert "sk-secret" not in str(request.headers)


def test_a_server_without_responses_is_asked_for_chat(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.otherwise = lambda request: error(404) if request.api == "responses" else Says("Hello")
    provider = as_provider("openai:m")
    for _ in range(2):
        assert provider.complete(Request([Message("user", "Hi")])).message.content == "Hello"
    assert [each.api for each in server.requests] == ["responses", "completions", "completions"]


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        (":99", "http://127.0.0.1:99/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("::1", "http://[::1]:11434/v1"),
        ('"a.test:99/ollama"', "http://a.test:99/ollama/v1"),
        ("https://a.test/", "https://a.test/v1"),
    ],
)
def test_ollamas_address(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert as_provider("ollama:m").server == url  # It is only built: nothing is sent.


@pytest.mark.parametrize("model", ["gpt-5", "olama:m", "ollama:", None])
def test_a_bad_model_gets_the_forms(model):
    with pytest.raises(InvalidArgument, match="'openai:NAME'"):
        as_provider(model)
