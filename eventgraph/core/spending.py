"""Which models a thread's tokens went to. The log holds no prices: a reader applies them."""

from collections.abc import Iterable, Sequence

from msgspec.structs import astuple, replace

from eventgraph.core import events as ev
from eventgraph.core.events import Spending, Usage


def spending_of(event: ev.Event) -> Sequence[Spending]:
    """A line for each call whose tokens the event counts."""
    match event:
        case ev.EffectCompleted(usage=Usage() as usage, result={"model": str(model)} as reply):
            server = reply.get("server")
            return [_one_call(usage, model, server if isinstance(server, str) else "")]
        case ev.ChildAdvanced(spending=[_, *_] as lines):
            return lines
        case ev.EffectCompleted() | ev.Spent() | ev.ChildAdvanced() if event.usage is not None:
            return [_one_call(event.usage)]
    return ()


def add_spending(totals: list[Spending], lines: Iterable[Spending]) -> None:
    """Add each line to the total for its model and server, so that `totals` stays short."""
    for line in lines:
        account = _account(line)
        for index, total in enumerate(totals):
            if _account(total) == account:
                totals[index] = replace(
                    total,
                    usage=total.usage + line.usage,
                    calls=total.calls + line.calls,
                    longest=max(total.longest, line.longest),
                )
                break
        else:
            totals.append(line)


def _one_call(usage: Usage, model: str = "", server: str = "") -> Spending:
    return Spending(usage, model, server, longest=usage.input_tokens or 0)


def _account(line: Spending) -> tuple[object, ...]:
    """Calls that left a count unreported are kept apart, or they would wipe out the others'."""
    return line.model, line.server, [count is None for count in astuple(line.usage)]
