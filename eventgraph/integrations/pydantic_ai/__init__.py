"""pydantic-ai's durability capability: `Agent(..., capabilities=[Durability()])`."""

from eventgraph.extras import missing_extra

try:
    import pydantic_ai.durable_exec  # noqa: F401
except ImportError as error:
    raise missing_extra("pydantic-ai", "pydantic-ai's durability capability") from error

from eventgraph.integrations.pydantic_ai.capability import Durability

__all__ = ["Durability"]
