"""A log and its workers over HTTP, in the run API of LangGraph Server. Start at `app.py`."""

try:
    import starlette  # noqa: F401
except ImportError as error:
    from eventgraph.extras import missing_extra

    raise missing_extra("serve", "Serving") from error

from eventgraph.serve.app import AgentServer

__all__ = ["AgentServer"]
