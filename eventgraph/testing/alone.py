"""Calling one node, tool or step by itself.

    with node_context(answers=[True], effects={"charge": "receipt-1"}) as ctx:
        assert pay({"amount": 5}, ctx) == {"receipt": "receipt-1"}

The context is that of a real task, on a log in memory, which stays open for the block. So values
are checked and stored as in a run. Only the waits differ, since nothing could run the node again.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from os import PathLike
from threading import Event
from typing import Any, NamedTuple

from eventgraph.core.asserts import failed_asserts
from eventgraph.core.codec.untyped import as_type, plain
from eventgraph.core.topology import START
from eventgraph.engine.context import Context, host_of
from eventgraph.engine.current import as_current
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.host import encode
from eventgraph.engine.sync import Engine
from eventgraph.graph.builder import Graph
from eventgraph.log.views import to_seconds

Mailed = Sequence[Any] | Mapping[str | None, Sequence[Any]]
"""Messages with no topic, or by topic."""


def by_topic(messages: Mailed) -> Mapping[str | None, Sequence[Any]]:
    return messages if isinstance(messages, Mapping) else {None: messages}


class Unanswered(BaseException):
    """The node waits for an answer to `question`, or for mail. Like a pause, no `Exception`."""

    def __init__(self, message: str, question: Any = None) -> None:
        super().__init__(message)
        self.question = question


class MadeCall(NamedTuple):
    """An effect, with its arguments as a log has them."""

    key: str
    args: list[Any]
    kwargs: dict[str, Any]


class NodeContext(Context):
    """A `Context` that never pauses, and that keeps what the node did with it."""

    def __init__(
        self, task: Context, answers: Iterable[Any], messages: Mailed, effects: list[MadeCall]
    ) -> None:
        super().__init__(host_of(task), task.thread, task.step, task.attempt, task.context)
        self.effects = effects
        self.questions: list[Any] = []
        self.sleeps: list[float] = []
        """In seconds."""
        self.progressed: list[Any] = []
        self._answers = deque(answers)
        self._mail = {topic: deque(each) for topic, each in by_topic(messages).items()}

    def interrupt(
        self,
        question: Any,
        *,
        returns: Any = Any,
        timeout: float | timedelta | None = None,
        default: Any = None,
        update: Mapping[str, Any] | None = None,
    ) -> Any:
        """The next of `answers`. With none left, a question that has a time-out times out."""
        encode(host_of(self), question, "question")
        self.questions.append(question)
        if self._answers:
            return as_type(returns, self._answers.popleft(), f"The answer to {question!r:.80}")
        if timeout is None:
            raise Unanswered(f"The node asks {question!r:.200}. Add to `answers`.", question)
        return default

    def receive(
        self,
        topic: str | None = None,
        *,
        timeout: float | timedelta | None = None,
        default: Any = None,
        returns: Any = Any,
    ) -> Any:
        """The next of `messages` on that topic. With none left, a time-out ends the wait."""
        if mail := self._mail.get(topic):
            return as_type(returns, mail.popleft(), f"The message on topic {topic!r}")
        if timeout is None:
            raise Unanswered(f"The node waits for mail on topic {topic!r}. Add to `messages`.")
        return default

    def sleep(self, seconds: float | timedelta) -> None:
        length = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        self.sleeps.append(to_seconds("seconds", max(length, 0)))

    def progress(self, value: Any) -> None:
        super().progress(value)
        self.progressed.append(value)


@contextmanager
def node_context(
    *,
    answers: Iterable[Any] = (),
    messages: Mailed = (),
    effects: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    context: Any = None,
    thread: str = "test",
    workspace: str | PathLike[str] | None = None,
) -> Iterator[NodeContext]:
    """A context to pass to a node or a tool, sync or async. Steps in the block find it too.

    `answers` go to its questions, and `messages` to `receive`, in order. `effects` gives results by
    key, or exceptions to raise, in place of calling those effects' functions.
    `state` is what a tool finds as `ctx.state`.
    """
    stubs, made = dict(effects or {}), list[MadeCall]()
    begun, ended = Future[Context](), Event()

    @contextmanager
    def intercept(call: EffectCall) -> Iterator[None]:
        made.append(MadeCall(call.name, **plain(call.arguments)))
        if call.name in stubs:
            if isinstance(stub := stubs[call.name], BaseException):
                raise stub
            call.supply(stub)
        yield

    def node(_state: object, ctx: Context) -> None:
        begun.set_result(ctx)
        ended.wait()

    graph = Graph({}, name="node_context")
    graph.add_node("node", node)
    graph.add_edge(START, "node")
    with Engine(graph, ":memory:") as engine, ThreadPoolExecutor(1) as runner:
        run: Future[Any] = runner.submit(
            engine.run,
            thread=thread,
            context=context,
            workspace=workspace,
            interceptors=[intercept],
        )
        try:
            if begun not in wait([begun, run], return_when=FIRST_COMPLETED).done:
                run.result()
            ctx = NodeContext(begun.result(), answers, messages, made)
            ctx.state = dict(state or {})
            with as_current(ctx):
                yield ctx
        finally:
            ended.set()


@contextmanager
def checking_tool_asserts() -> Iterator[None]:
    """Raise the first `assert` that failed in an agent's tool, when the block ends.

    A run gives a tool's error to the model. The pytest plugin makes this check for each test.
    """
    with failed_asserts() as failed:
        try:
            yield
        finally:
            if failed:
                raise failed[0]
