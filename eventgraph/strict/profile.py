"""The profiles, which are a host's whole handle on the strict runtime.

profile = StrictRuntimeProfile(provider, "host.db", max_input_tokens=8000)
feed = profile.feed("alice", "chat")
feed.append("Hello.")
profile.activate("alice", feed.epoch())
engine = Engine(create_react_graph(profile.provider), profile.log)
profile.attach(engine)
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

from eventgraph.agents.subagents.agent import BoundAgent
from eventgraph.core.errors import InvalidArgument, InvalidGraph
from eventgraph.core.limits import check_count, listed
from eventgraph.engine.options import Interceptor
from eventgraph.engine.sync import BaseEngine, attach_interceptor
from eventgraph.graph.builder import Graph, declared_nodes
from eventgraph.log.access import ledgers_of
from eventgraph.log.log import Log
from eventgraph.models.naming import as_provider
from eventgraph.models.provider import Provider, Supervisor
from eventgraph.strict.dispatch import (
    Action,
    Attachment,
    Hook,
    Owner,
    ProfilePolicy,
    ProfileProvider,
    is_attachment,
)
from eventgraph.strict.epochs import (
    Lane,
    RequestLimits,
    active_owners,
)
from eventgraph.strict.errors import EpochError, check_name
from eventgraph.strict.feeds import Feed
from eventgraph.strict.records import ContextEpoch
from eventgraph.strict.stepper import Stepper

LogLike = Log | str | os.PathLike[str]


class Profile:
    """What both profiles do. All their state is in the log, so a new one goes on from there."""

    def __init__(
        self, provider: Provider | str, log: LogLike, limits: RequestLimits, hooks: tuple[Hook, ...]
    ) -> None:
        provider = as_provider(provider)
        if isinstance(provider, Supervisor):
            raise InvalidArgument(f"A profile needs a raw Provider, not {type(provider).__name__}.")
        self._policy = ProfilePolicy(provider.without_retries(), limits, hooks)
        self.provider: Provider = ProfileProvider(self._policy)
        """The one to build graphs with."""
        self.log = log if isinstance(log, Log) else Log(log)
        self._owns_log = self.log is not log
        self._ledgers = ledgers_of(self.log)

    def feed(self, owner: str, name: str) -> Feed:
        """That owner's feed of that name. It is empty until something is appended."""
        return Feed(self._ledgers, owner, name)

    def activate(
        self, owner: str, epoch: ContextEpoch, predecessor: ContextEpoch | None = None
    ) -> None:
        """Make `epoch` what the owner's next model call is built from.

        Its claim to extend is checked against `predecessor`, or else the active epoch. If that
        or its records fail their check, it raises `EpochError` and the active epoch stays.
        """
        if not (isinstance(epoch, ContextEpoch) and isinstance(predecessor, ContextEpoch | None)):
            raise InvalidArgument("An epoch is a ContextEpoch, as `feed.epoch()` gives.")
        if epoch.owner != owner:
            message = f"Epoch {epoch.id:.12} belongs to {epoch.owner!r}, not to {owner!r}."
            raise EpochError(message, owner=owner)
        Lane(self._ledgers, owner).activate(epoch, predecessor)

    def active(self, owner: str) -> ContextEpoch | None:
        """The epoch that was last activated for the owner, by any process."""
        check_name("An owner", owner)
        return Lane(self._ledgers, owner).history().active()

    def attach(
        self, engine: BaseEngine, *, owner: Owner | None = None, stepper: Stepper | None = None
    ) -> None:
        """Take the model calls of the engine's later runs through this profile.

        `owner` is a name, or a function of the thread's id. By default it is the only owner with
        an active epoch, or else `EpochError` is raised. Raises `InvalidGraph` if a built-in node
        holds another provider. Attaching again replaces the earlier `owner` and `stepper`.
        """
        if isinstance(engine, BoundAgent):
            raise InvalidArgument(
                "A bound agent has no engine. Give its calls "
                "interceptors=[profile.interceptor(agent, owner=...)]."
            )
        attachment = self.interceptor(engine, owner=owner, stepper=stepper)
        replaces = partial(is_attachment, policy=self._policy)
        attach_interceptor(engine, attachment, replaces=replaces)

    def interceptor(
        self,
        runner: BaseEngine | BoundAgent[Any, Any],
        *,
        owner: Owner | None = None,
        stepper: Stepper | None = None,
    ) -> Interceptor:
        """What `attach` installs, for the `interceptors=` of a call, such as a bound agent's."""
        if not isinstance(runner, BaseEngine | BoundAgent):
            raise InvalidArgument(f"A profile attaches to an engine, not to {runner!r:.80}.")
        if not _same_log(runner.log, self.log):
            raise InvalidArgument(f"{runner!r} is on another log. Build it on `profile.log`.")
        if not isinstance(stepper, Stepper | None):
            raise InvalidArgument(f"`stepper` is a Stepper(), not {stepper!r}.")
        _check_providers(runner.graph, self.provider)
        if owner is None:
            owner = self._only_owner()
        elif not callable(owner):
            check_name("An owner", owner)
        return Attachment(self._policy, self.log, self._ledgers, owner, stepper)

    def close(self) -> None:
        """Closes the log, if the profile was given a path."""
        if self._owns_log:
            self.log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _only_owner(self) -> str:
        if len(owners := active_owners(self._ledgers)) != 1:
            raise EpochError(
                f"{len(owners)} owners have an active epoch, so there is no default. Pass owner=."
            )
        return owners[0]


class StrictRuntimeProfile(Profile):
    """Sends only active epochs, within a ceiling, past the host's hooks, and keeps receipts.

    `required` names the artifacts that every epoch must have. A bare function among `hooks` is
    mandatory at every point.
    """

    def __init__(
        self,
        provider: Provider | str,
        log: LogLike,
        *,
        max_input_tokens: int,
        hooks: Iterable[Hook | Callable[[Action], object]] = (),
        required: Iterable[str] = (),
    ) -> None:
        check_count("max_input_tokens", max_input_tokens, least=1)
        names = listed("required", required)
        for name in names:
            check_name("A required artifact's name", name)
        checked = tuple(h if isinstance(h, Hook) else Hook(h) for h in listed("hooks", hooks))
        super().__init__(provider, log, RequestLimits(max_input_tokens, names), checked)


class RecordedProfile(Profile):
    """Keeps epochs and receipts, with no hooks, required artifacts or ceiling."""

    def __init__(self, provider: Provider | str, log: LogLike) -> None:
        super().__init__(provider, log, RequestLimits(), ())


def _same_log(a: Log, b: Log) -> bool:
    paths = {os.path.realpath(os.path.expanduser(log.path)) for log in (a, b)}  # noqa: PTH111
    return a is b or (len(paths) == 1 and a.path != ":memory:")


def _check_providers(graph: Graph, provider: Provider) -> None:
    """Raise `InvalidGraph` if a built-in node, in a subgraph or subagent too, holds another."""
    for path, held in _providers(graph):
        if held is not provider:
            where = " > ".join(path)
            message = f"Node {where!r} holds another provider. Give it `profile.provider`."
            raise InvalidGraph(message, node=path[-1])


def _providers(graph: Graph, *hosts: str) -> Iterator[tuple[tuple[str, ...], object]]:
    for path, node in declared_nodes(graph, *hosts):
        yield from ((path, provider) for provider in node.providers)
        for child in node.subagents:
            yield from _providers(child, *path[:-1], child.name)
