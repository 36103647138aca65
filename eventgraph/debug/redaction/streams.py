"""Finding a secret that no one string holds whole.

The strings that follow each other in one place, such as a task's progress or a channel's writes,
are a stream. A string may go on where the last one ended, or repeat it and add to it.
"""

from collections import deque
from collections.abc import Iterator
from typing import TypeAlias

from eventgraph.debug.redaction.secret import Secret, Span

Leaf: TypeAlias = tuple[int, int]
"""A string in a thread: its event's position, and its turn among that event's strings."""

Finding: TypeAlias = tuple[Leaf, Span]


class Stream:
    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        self._tail = ""
        """The end of the strings so far, long enough to hold all but the end of the secret."""
        self._chunks: deque[tuple[Leaf, int]] = deque(maxlen=secret.longest)
        self._latest = ""
        self._versions: deque[tuple[Leaf, int]] = deque(maxlen=secret.longest)
        """The strings that the latest one grew from, and itself, each with its length."""

    def feed(self, leaf: Leaf, text: str) -> list[Finding]:
        """Where the secret stands in this string, and in earlier ones that it completes."""
        if not text:
            return []
        if not text.startswith(self._latest):
            self._versions.clear()
        for recent in (self._chunks, self._versions):
            recent.append((leaf, len(text)))
        findings = [*self._in_versions(text), *self._across_chunks(text)]
        reach = self._secret.longest
        self._latest, self._tail = text, (self._tail + text[-reach:])[-reach:]
        return findings

    def _in_versions(self, text: str) -> Iterator[Finding]:
        for start, stop in self._secret.spans(text):
            for leaf, length in self._versions:
                if start < length:
                    yield leaf, (start, min(stop, length))

    def _across_chunks(self, text: str) -> Iterator[Finding]:
        seam = len(self._tail)
        for start, stop in self._secret.spans(self._tail + text[: self._secret.longest]):
            if start < seam < stop:
                end = seam + len(text)
                for leaf, length in reversed(self._chunks):
                    begin = end - length
                    if start < end:
                        yield leaf, (max(start - begin, 0), min(stop - begin, length))
                    end = begin
