"""The seam between eventgraph and a language model."""

from abc import ABC, abstractmethod
from typing import Self

from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.models.blocking import on_worker
from eventgraph.models.reply import OnDelta, Reply
from eventgraph.models.request import Request


class Provider(ABC):
    """Answers requests. A provider of your own needs only `complete`.

    One provider serves many threads and event loops, at once or in turn.
    """

    model: str = ""
    """The model for requests that name none."""

    @property
    def identity(self) -> str:
        """How a receipt names this provider. It is logged, so it must hold no secret."""
        return type(self).__name__

    @abstractmethod
    def complete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Return the model's whole reply, or raise a `ModelError`.

        Given `on_delta`, stream the reply to it if the model can. An exception from `on_delta`
        ends the call and reaches the caller.
        """

    async def acomplete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Await `complete`. Unless overridden, it and `on_delta` run in a worker thread."""
        return await on_worker(self.complete, request, on_delta)

    def prepare(self, request: Request) -> Request:
        """Return `request` as it will be sent, with this provider's defaults filled in.

        This is the form to record. Preparing it again changes nothing.
        """
        if not isinstance(request, Request):
            raise InvalidArgument(
                f"A provider takes a Request, not a {type(request).__name__}: "
                "Request([Message('user', text)])."
            )
        model = request.model or self.model
        return request if model == request.model else replace(request, model=model)

    def without_retries(self) -> Self:
        """Return a provider like this one that sends each request at most once."""
        return self
