"""Parting reasoning from the answer, for servers that leave both in the content."""

from collections.abc import Callable

from eventgraph.models.reply import Delta

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Splits `<think>reasoning</think> answer`, wherever its pieces are cut.

    Only a tag that opens the content counts, so an answer may still talk about such tags.
    """

    def __init__(self) -> None:
        self._blanks: list[str] = []
        """What came before the first word or tag."""
        self._held = ""
        self._state: Callable[[str], Delta] = self._undecided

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
        if start.startswith(_OPEN):
            self._state = self._thinking
            return self._thinking(start.removeprefix(_OPEN))
        if _OPEN.startswith(start):
            self._blanks.append(text.removesuffix(start))
            self._held = start
            return Delta()
        self._state = self._answering
        return Delta("".join(self._blanks) + text)

    def _thinking(self, text: str) -> Delta:
        reasoning, closed, rest = text.partition(_CLOSE)
        if closed:
            self._state = self._before_answer
            return Delta(self._before_answer(rest).text, reasoning)
        self._held = max(_CLOSE[:n] for n in range(len(_CLOSE)) if text.endswith(_CLOSE[:n]))
        return Delta(reasoning=text.removesuffix(self._held))

    def _before_answer(self, text: str) -> Delta:
        if answer := text.lstrip():
            self._state = self._answering
        return Delta(answer)

    def _answering(self, text: str) -> Delta:
        return Delta(text)
