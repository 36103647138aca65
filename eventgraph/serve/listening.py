"""Running an `AgentServer` by itself, under uvicorn."""

import logging
import socket

import uvicorn

from eventgraph.core.errors import InvalidArgument
from eventgraph.serve.app import AgentServer


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        message = f"Cannot listen on {host} port {port}: {error.strerror}. Choose another."
        raise InvalidArgument(message) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a token waits for the next.
    return listener


class HttpServer(uvicorn.Server):
    """It cuts the streams as it stops, which uvicorn would wait for."""

    def __init__(self, app: AgentServer) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)
        self._app = app
        logging.getLogger("uvicorn.error").addFilter(_is_no_cut_stream)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.stop_serving()
        await super().shutdown(sockets)


def _is_no_cut_stream(record: logging.LogRecord) -> bool:
    return "without completing response" not in str(record.msg)
