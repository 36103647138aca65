"""A loopback model server that plays a script and keeps what it was sent.

    with ModelServer(Says(calls=[ToolCall("add", {"a": 1}, "c1")]), Says("Done.")) as server:
        provider = OpenAIProvider(base_url=server.url, model="m", api_key="")
        ...
        assert len(server.requests) == 2

An entry is a `Says`, which suits its format and its streaming to the request; a `Response`, sent
as it is; or a function from the `Received` request to either. A function may block, to hold a
call in flight. `otherwise` is the entry for every request after the script's end.

When the block ends, it fails unless each request was valid by its vendor's own package.
"""

import json
import socket
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.models import official, wire


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    body: bytes
    connection: socket.socket

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def api(self):
        return self.path.partition("?")[0].rpartition("/")[2]


@dataclass
class Response:
    """Each chunk is sent by itself, so a generator may block between two."""

    chunks: Iterable[bytes] = ()
    status: int | None = 200
    """None hangs up without a word."""
    headers: dict[str, str] = field(default_factory=dict)
    cut: bool = False
    """Whether to hang up after the chunks, where the body should have been ended."""


def whole(data, status=200, headers=None):
    """A response of one JSON value."""
    headers = {"Content-Type": "application/json", **(headers or {})}
    return Response([json.dumps(data, ensure_ascii=False).encode()], status, headers)


def stream(events):
    """A response of server-sent events, each a JSON value or a string such as `[DONE]`."""
    chunks = [wire.sse(event) for event in events]
    return Response(chunks, headers={"Content-Type": "text/event-stream"})


def error(status, message="no", headers=None):
    return whole({"error": {"message": message}}, status, headers)


@dataclass
class Says:
    """A well-formed reply. `calls` are `ToolCall`s; `tokens` are the input and output counts."""

    text: str = ""
    calls: Iterable = ()
    tokens: tuple[int, int] = (10, 5)

    def __call__(self, request):
        write_whole, write_events = _WRITERS[request.api]
        if request.json.get("stream"):
            return stream(write_events(self.text, self.calls, self.tokens))
        return whole(write_whole(self.text, self.calls, self.tokens))


_WRITERS = {
    "completions": (wire.openai_reply, wire.openai_events),
    "responses": (wire.responses_reply, wire.responses_events),
    "messages": (wire.anthropic_reply, wire.anthropic_events),
}


class ModelServer:
    """Serves from a thread of this process while its `with` block lasts."""

    def __init__(self, *script, otherwise=None):
        self.script = deque(script)
        self.otherwise = otherwise or error(418, "The server's script has run out.")
        self.requests = []
        self._unchecked = []  # A test may clear `requests`.
        self._lock = threading.Lock()

    def __enter__(self):
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.respond = self._respond
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        self.hang_up()
        for request in self._unchecked:
            official.check_request(request.api, request.json, request.headers)

    @property
    def connections(self):
        return {request.connection for request in self.requests}

    def hang_up(self):
        """Close every connection, as a server does to idle ones."""
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _respond(self, request):
        with self._lock:
            self.requests.append(request)
            if request.api in _WRITERS:  # It also plays other services.
                self._unchecked.append(request)
            entry = self.script.popleft() if self.script else self.otherwise
        while callable(entry):
            entry = entry(request)
        return entry


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client may have been cancelled or killed.
            super().handle()

    def do_POST(self):
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.respond(Received(self.path, headers, body, self.connection))
        if response.status is not None:
            self._send(response)
            self.close_connection = response.cut

    do_GET = do_DELETE = do_POST

    def _send(self, response):
        self.send_response(response.status)
        for name, value in {"Transfer-Encoding": "chunked", **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, response.chunks):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if not response.cut:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
