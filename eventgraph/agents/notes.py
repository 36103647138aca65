"""What built-in middleware knows of a thread beyond its graph's channels.

A channel ends with its subgraph's run, and a write to one is lost with an abandoned step. A note is
an event that the fold keeps for the whole thread, so it holds in every later turn and in any fork
that is taken after it.

A replay shows a task its state and its effects, but nothing of the thread around it. So whatever
is read here, and changes what the task calls or writes, goes through `logged_finding`. Only a
note whose key begins with `REPLAYED` needs none.
"""

from collections.abc import Callable

from eventgraph.agents.middleware import run_blocking
from eventgraph.core.events import Extension, task_name
from eventgraph.core.state import NOTE, effect_slot
from eventgraph.engine.context import Context, host_of

FINDING = "agent.found:"
"""What the key of each effect of `logged_finding` begins with."""


def read_note(ctx: Context, key: str) -> str:
    return host_of(ctx).thread.notes.get(key, "")


def change_note(ctx: Context, key: str, change: Callable[[str], str]) -> None:
    """Give the note a new text, made from its old one. It is stored with the next commit."""
    host = host_of(ctx)
    with host.recording(new_work=False):
        old = read_note(ctx, key)
        if (new := change(old)) != old:
            host.record(Extension(NOTE, [key, new], *host.address))


async def logged_finding(ctx: Context, name: str, found: str) -> str:
    """`found`, or what the task found when it first got here. Finding nothing logs nothing."""
    key = FINDING + name
    if not found and effect_slot(key, 0) not in host_of(ctx).folded.effects:
        return ""
    logged: str = await run_blocking(ctx, lambda: ctx.effect(key, lambda: found, repeatable=True))
    return logged


def tasks_abreast(ctx: Context) -> int:
    """The most tasks in one step, of the task's graph and those around it. In a replay it is 0."""
    host = host_of(ctx)
    with host.recording(new_work=False):
        frames = host.thread.frames.values()
        return max((len(frame.ready) + len(frame.sends()) for frame in frames), default=0)


def agent_name(ctx: Context) -> str:
    """Tells a node apart from its namesakes in other subgraphs, and is the same in each turn."""
    host = host_of(ctx)
    with host.recording(new_work=False):
        hosts = {task.inner: address for address, task in host.thread.tasks()}
    path, scope = [ctx.node], host.address[2]
    while scope in hosts:
        node, send, scope = hosts[scope]
        path.append(task_name(node, send))
    return "/".join(reversed(path))
