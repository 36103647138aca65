"""Typed answers: telling a model the schema, checking its answer, and having it corrected."""

import json
from typing import Any

from eventgraph.agents.middleware import BY_MIDDLEWARE, AskModel, Middleware, ModelStep
from eventgraph.agents.schemas import DoesNotFit, find_value, schema_of
from eventgraph.core.errors import InvalidArgument, InvalidValue
from eventgraph.models.messages import Message, Reply

ANSWER = "structured_response"

_CORRECTIONS_MAX = 2

_ASK_FOR_SHORTER = Message(
    "user",
    "Your answer was cut off. Do not continue it: give a shorter, complete one in its place.",
)


def with_schema(instructions: str, schema: dict[str, Any] | None) -> str:
    if schema is None:
        return instructions
    form = f"Give your final answer as JSON that fits this schema:\n{json.dumps(schema)}"
    return f"{instructions}\n\n{form}".lstrip()


def read_answer(reply: Message, kind: Any) -> Any:
    """Raises `DoesNotFit`. The start of an answer is none, even if it holds a value that fits."""
    if reply.partial:
        raise DoesNotFit(["the reply was cut off by the token limit or a filter"])
    if reply.tool_calls:
        raise DoesNotFit(["the reply calls a tool in place of answering"])
    return find_value(reply.content, kind)


def complaint(reply: Message, error: DoesNotFit) -> Message:
    """What asks the model to correct its reply."""
    if reply.partial:
        return _ASK_FOR_SHORTER
    problems = "".join(f"- {problem}\n" for problem in error.problems)
    request = "Reply with only the corrected JSON."
    return Message("user", f"Your answer does not fit the schema:\n{problems}{request}")


class TypedAnswer(Middleware):
    """Writes the turn's last reply to `structured_response`, as a `kind`."""

    def __init__(self, channel: str, kind: Any) -> None:
        self._channel, self._kind = channel, kind
        try:
            self._schema = None if kind is str else schema_of(kind)
        except (NameError, TypeError) as error:
            raise InvalidArgument(f"The output {kind!r:.80} has no JSON schema: {error}") from error
        # OpenAI refuses a request that holds the reply to anything but one object.
        is_object = self._schema is not None and self._schema.get("type") == "object"
        self._enforced = self._schema if is_object else None

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply:
        if step.purpose != "reply":
            return await proceed(step)
        step = step.replace(instructions=with_schema(step.instructions, self._schema))
        # A server that is held to a schema calls no tools.
        reply = await proceed(step if step.tools else step.replace(schema=self._enforced))
        for corrections in range(_CORRECTIONS_MAX + 1):
            try:
                step.writes.append((ANSWER, read_answer(reply.message, self._kind)))
                return reply
            except DoesNotFit as error:
                if reply.message.tool_calls or reply.model == BY_MIDDLEWARE:
                    break
                if corrections == _CORRECTIONS_MAX:
                    raise _never_fitted(error) from None
                said = [reply.message, complaint(reply.message, error)]
            step.writes.append((self._channel, said))
            step = step.replace(messages=[*step.messages, *said], purpose="correction")
            reply = await proceed(step.replace(tools=(), schema=self._enforced))
        if step.state[ANSWER] is not None:  # It is an earlier turn's.
            step.writes.append((ANSWER, None))
        return reply


def _never_fitted(error: DoesNotFit) -> InvalidValue:
    return InvalidValue(
        f"After {_CORRECTIONS_MAX} corrections, the model's answer still does not fit `output`: "
        f"{'; '.join(error.problems)}. Ask again with recover(fresh=['model']), or abandon "
        "the turn."
    )
