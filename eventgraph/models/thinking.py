"""Telling a model's thinking from its answer, where a server has left both in the text.

The thinking stands between tags that open the text. Some chat templates put the opening tag into
the prompt, which leaves the model only `</think>` to write. That shows only once the thinking is
over, so the first such reply streams as text, and the model's later ones as reasoning.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace

from eventgraph.models.messages import Delta, Message, OnDelta, Thought
from eventgraph.models.vendors import LONE_CLOSER, THINK_TAGS

# Where an answer is about that tag, a blank within a sentence or a quoting mark precedes it.
_END_OF_THINKING = re.compile(
    rf"""(?:(?<![ `'"\u201c\u2018(\[*_|>/\\])|(?<=[.!?] )){LONE_CLOSER}"""
)


def with_thinking_apart(message: Message) -> Message:
    """`message` with the thinking that is in its content among its thoughts."""
    if message.reasoning:
        return message
    if (end := end_of_untagged_thinking(message)) is not None:
        reasoning = message.content[:end]
        answer = message.content[end + len(LONE_CLOSER) :].lstrip()
    else:
        tags = ThinkTags()
        first, last = tags.feed(message.content), tags.close()
        reasoning, answer = first.reasoning + last.reasoning, first.text + last.text
    thoughts = (*message.thoughts, Thought(reasoning)) if reasoning else message.thoughts
    return replace(message, content=answer, thoughts=thoughts)


def end_of_untagged_thinking(message: Message) -> int | None:
    """Where a closing tag stands that nothing opened, unless it is part of code or of JSON."""
    closer = None if message.reasoning else _END_OF_THINKING.search(message.content)
    if closer is None:
        return None
    before = message.content[: closer.start()]
    is_code = before.count("```") % 2 or before.rpartition("\n")[2].count("`") % 2
    is_json = before.lstrip().startswith(("{", "["))
    return None if is_code or is_json or "<think" in before else closer.start()


class ThinkingRelay:
    """Passes a reply's deltas on, with the thinking that is in their text as reasoning."""

    def __init__(self, on_delta: OnDelta, *, expects_thinking: bool) -> None:
        self._on_delta = on_delta
        self._tags: ThinkTags | None = ThinkTags(is_open=expects_thinking)
        self._owes_answer = expects_thinking

    def __call__(self, delta: Delta) -> None:
        if delta.reasoning:  # The server tells them apart itself.
            self._stop_splitting()
        self._send(self._tags.feed(delta.text) if self._tags else delta)

    def close(self, answer: str) -> None:
        """Send what was held back, and the `answer` if it was all taken for thinking."""
        self._stop_splitting()
        if self._owes_answer:
            self._send(Delta(answer))

    def _stop_splitting(self) -> None:
        if self._tags:
            self._send(self._tags.close())
        self._tags = None

    def _send(self, delta: Delta) -> None:
        self._owes_answer &= not delta.text
        if delta.text or delta.reasoning:
            self._on_delta(delta)


class ThinkTags:
    """Splits `<think>reasoning</think> answer`, wherever its pieces are cut.

    Some servers leave both in the content. Only a tag that opens the content counts, so an answer
    may still talk about such tags. With `is_open`, the prompt has ended with that tag.
    """

    def __init__(self, *, is_open: bool = False) -> None:
        self._blanks: list[str] = []
        """What came before the first word or tag."""
        self._held = ""
        self._closer = LONE_CLOSER
        self._state: Callable[[str], Delta] = self._thinking if is_open else self._undecided

    def feed(self, piece: str) -> Delta:
        """Return what is now certain, holding back whatever may yet turn out to be a tag."""
        text, self._held = self._held + piece, ""
        return self._state(text)

    def close(self) -> Delta:
        """Return what was held back."""
        if self._state == self._undecided:
            return Delta("".join(self._blanks) + self._held)
        return Delta(reasoning=self._held)

    def _undecided(self, text: str) -> Delta:
        start = text.lstrip()
        for opener, closer in THINK_TAGS.items():
            if start.startswith(opener):
                self._state, self._closer = self._thinking, closer
                return self._thinking(start.removeprefix(opener))
        if any(opener.startswith(start) for opener in THINK_TAGS):
            self._blanks.append(text.removesuffix(start))
            self._held = start
            return Delta()
        self._state = self._answering
        return Delta("".join(self._blanks) + text)

    def _thinking(self, text: str) -> Delta:
        closer = self._closer
        reasoning, closed, rest = text.partition(closer)
        if closed:
            self._state = self._before_answer
            return Delta(self._before_answer(rest).text, reasoning)
        self._held = max(closer[:n] for n in range(len(closer)) if text.endswith(closer[:n]))
        return Delta(reasoning=text.removesuffix(self._held))

    def _before_answer(self, text: str) -> Delta:
        if answer := text.lstrip():
            self._state = self._answering
        return Delta(answer)

    def _answering(self, text: str) -> Delta:
        return Delta(text)
