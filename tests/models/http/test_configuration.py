import traceback

import pytest

from eventgraph.core.errors import InvalidArgument
from eventgraph.models import ModelError, OpenAIProvider, Request
from eventgraph.models.http.provider import build_call
from tests.models.servers import ModelServer, Response, Says, error, stream

KEY = "sk-very-secret-key"


def test_environment_supplies_the_defaults(provider_type, server, complete, monkeypatch):
    vendor = provider_type.__name__.removesuffix("Provider").removesuffix("Responses").upper()
    for name, value in {"API_KEY": f"{KEY}\n", "BASE_URL": server.url, "MODEL": "env"}.items():
        monkeypatch.setenv(f"{vendor}_{name}", value)
    server.otherwise = Says("Hi")
    complete(provider_type())
    complete(provider_type(api_key=f"{KEY}\n", model="given", headers={"X-Team": "a"}))

    implicit, explicit = server.requests
    name, value = ("authorization", f"Bearer {KEY}") if vendor == "OPENAI" else ("x-api-key", KEY)
    assert (implicit.json["model"], explicit.headers[name]) == ("env", value)
    assert (explicit.json["model"], explicit.headers["x-team"]) == ("given", "a")
    assert name not in implicit.headers


@pytest.fixture
def vendor_host(provider_type, monkeypatch):
    """The vendor's host, whose key is in the environment."""
    vendor = provider_type.__name__.removesuffix("Provider").removesuffix("Responses")
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", f"{KEY}\n")
    return f"api.{vendor.lower()}.com"


@pytest.mark.parametrize(
    ("url", "gets_key"),
    [
        ("", True),
        ("https://{}/v1", True),
        ("HTTPS://{}:443/v1/", True),
        ("https://other.{}/v1", False),
        ("http://{}/v1", False),
        ("https://{}:8443/v1", False),
        ("https://{}.example.test/v1", False),
        ("https://not{}/v1", False),
        ("https://{}@example.test/v1", False),
        ("https://example.test\\@{}/v1", False),
        ("https://example.test\\.{}/v1", False),
        ("https://example.test/{}", False),
        ("https://example.test#.{}", False),
    ],
)
def test_key_from_the_environment_is_for_the_vendor_alone(connect, vendor_host, url, gets_key):
    provider = connect(base_url=url.format(vendor_host))  # It is only built: nothing is sent.
    assert (KEY in str(build_call(provider, Request([])).endpoint.headers)) == gets_key


def test_openais_regions_get_its_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider = OpenAIProvider(base_url="https://EU.api.openai.com/v1", model="m")  # Only built.
    assert KEY in str(build_call(provider, Request([])).endpoint.headers)


def test_server_that_demands_a_key_gets_advice_and_not_the_vendors(
    server, connect, complete, vendor_host
):
    server.script.append(error(401, "Who are you?"))
    with pytest.raises(ModelError, match=f"sent only to https://{vendor_host}.* api_key="):
        complete(connect())
    assert KEY not in repr(server.requests)


def test_key_does_not_follow_a_redirect(server, connect, complete):
    with ModelServer() as other:
        server.script.append(Response(status=307, headers={"Location": other.url}))
        with pytest.raises(ModelError, match="307"):
            complete(connect(api_key=KEY))
    assert not other.requests


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"model": None}, "_MODEL"),
        ({"base_url": None}, "_API_KEY"),
        ({"base_url": "localhost:8080"}, "HTTP URL"),
        ({"base_url": "http://localhost:port"}, "HTTP URL"),
        ({"api_key": f"{KEY}\nmore"}, "one line"),
        ({"base_url": "http://a..test"}, "HTTP URL"),
        ({"retries": -1}, "retries"),
        ({"max_reply_bytes": 0}, "max_reply_bytes"),
    ],
)
def test_bad_option_is_refused_when_the_provider_is_built(connect, options, says):
    with pytest.raises(InvalidArgument, match=says) as caught:
        connect(**options)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    "response",
    [
        error(401, f"Bad key: {KEY}"),
        error(401, "." * 990 + KEY),
        stream([{"error": {"message": KEY, "code": KEY}}]),
        Response([KEY.encode()]),
        Response(headers={f"{KEY} bad header": ""}),
    ],
)
def test_key_that_a_server_quotes_reaches_no_error(server, connect, complete, response):
    server.script.append(response)
    provider = connect(api_key=KEY, retries=0)
    with pytest.raises(ModelError, match="redacted") as caught:
        complete(provider)
    shown = [traceback.format_exception(caught.value), vars(caught.value), provider, vars(provider)]
    assert KEY[:7] not in repr(shown)
    assert caught.value.__context__ is None


def test_credentials_in_the_url_are_sent_but_never_shown(server, connect, complete):
    server.script.append(error(401, "Neither hunter2 nor opensesame will do for x or Xerxes."))
    url = server.url.replace("//", "//ada:hunter2@") + "?key=opensesame"
    provider = connect(base_url=url, api_key="x")
    with pytest.raises(ModelError) as caught:
        complete(provider)
    assert server.requests[0].path.endswith("?key=opensesame")
    assert str(caught.value).endswith("[redacted] nor [redacted] will do for [redacted] or Xerxes.")
    for secret in "hunter2", "opensesame":
        assert secret not in f"{provider!r} {caught.value}"


def test_loopback_server_is_reached_without_the_proxy(server, connect, complete, monkeypatch):
    server.script.append(Says("Hi"))
    with ModelServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert complete(connect()).message.content == "Hi"
    assert not proxy.requests


def test_another_server_is_reached_through_the_proxy(server, connect, complete, monkeypatch):
    monkeypatch.setattr("eventgraph.models.http.transport.is_loopback", lambda host: False)
    with ModelServer() as proxy:
        proxy.script.append(Says("Hi"))
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert complete(connect(retries=0)).message.content == "Hi"
    assert not server.requests


def test_unusable_proxy_variable_is_named(server, connect, complete, monkeypatch):
    monkeypatch.setattr("eventgraph.models.http.transport.is_loopback", lambda host: False)
    monkeypatch.setenv("all_proxy", server.url.replace("http", "socks"))
    with pytest.raises(ModelError, match="proxy or SSL_CERT variables") as caught:
        complete(connect(retries=0))
    assert not caught.value.maybe_accepted


def test_the_timeout_may_be_endless(server, connect, complete):
    server.script.append(Says("Hi"))
    assert complete(connect(timeout=float("inf"))).message.content == "Hi"
