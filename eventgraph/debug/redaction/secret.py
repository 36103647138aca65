"""Finding a secret in stored values, and taking it out.

`Secret` knows the spellings that a text takes on its way into a log: quoted, escaped, encoded or
abbreviated. `Stream` finds it where no one string holds it whole, as in a streamed reply.
`Scrubber` takes it out of a value, or of a change to one.
"""

import re
from base64 import b64encode, urlsafe_b64encode
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from html.entities import html5
from itertools import groupby
from typing import TypeAlias
from unicodedata import category, normalize

from eventgraph.core.channels import diff, patch
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.untyped import KeyPath, Traversal
from eventgraph.core.codec.wire import REDACTED, TAG, Wire
from eventgraph.core.errors import InvalidArgument
from eventgraph.debug.redaction.fragments import Span, spans_across_events, spellings_in_streams

_SECRET_CHARS_MIN = 4
_PART_CHARS_MIN = 8  # A shorter part of a secret could be anything.
_PART_CHARS_MAX = 256
_OWN_WORDS = (
    *("kwargs", "model_request", "messages", "role", "system", "user", "assistant"),
    *("content", "tool_calls", "tool_call_id", "name", "arguments"),
)
_ESCAPE_CHARS_MAX = 32
_UNSEEN = (
    r"[\xad\u034f\u061c\u115f\u1160\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164"
    r"\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e01ef]"
)
"""Marks that take no room on a screen, and that web pages and editors slip into a text."""
_UNSEEN_CHARS_MAX = 16
"""How many of them are allowed for, in a secret that is split across strings."""
_SLASHES_MAX = 8  # What quoting three times over makes of one.
_SLASH = r"(?:\\|%(?:25)?5[Cc])"
_SHORT_FORMS = {
    " ": r"\+|%2[Bb]",
    "'": r"""'\\*"'\\*"'|'\\+''""",  # Inside a shell's single quotes.
    **{char: _SLASH + letter for char, letter in zip("\b\f\n\r\t", "bfnrt", strict=True)},
}


class Secret:
    """A text to hide. `longest` is the most characters that one of its spellings can take."""

    def __init__(self, given: str) -> None:
        text = _visible(given) if is_text(given) else given
        if not is_text(text) or len(text.strip()) < _SECRET_CHARS_MIN or text in REDACTED:
            raise InvalidArgument(
                f"A secret is text of at least {_SECRET_CHARS_MIN} characters, and no part of "
                f"{REDACTED!r}. Nothing was changed."
            )
        if any(text in word for word in _OWN_WORDS):
            raise InvalidArgument(
                "The text is part of a word that effects and messages are stored with, which "
                "could not be read without it. Give a longer text. Nothing was changed."
            )
        self.text = text
        forms = {given, text, *(normalize(form, text) for form in ("NFC", "NFD", "NFKC"))}
        encoded = {spelling for form in forms for spelling in _encoded(form)}
        escaped_chars = [sum(1 if _is_plain(c) else _ESCAPE_CHARS_MAX for c in f) for f in forms]
        self.longest = max(*escaped_chars, *map(len, encoded)) + _UNSEEN_CHARS_MAX
        escaped = map(_escaped, sorted(forms, key=lambda form: (-len(form), form)))
        self._whole = re.compile("|".join([*escaped, _any_of(encoded)]))
        self._cut = re.compile(f"{self._whole.pattern}|{_shortened(text)}")
        self.in_streams = spellings_in_streams(forms)

    def spans(self, text: str) -> list[Span]:
        pattern = self._cut if "..." in text or "…" in text else self._whole
        whole = [match.span() for match in pattern.finditer(text)]
        return [*whole, *spans_across_events(text, self.in_streams)]

    def hide(self, text: str) -> str:
        return blank(text, self.spans(text))


def blank(text: str, spans: Iterable[Span]) -> str:
    """`text` with `REDACTED` in place of each span. Spans may overlap."""
    kept, reached = [], 0
    for start, stop in sorted(spans):
        if start >= reached:
            kept += [text[reached:start], REDACTED]
        reached = max(reached, stop)
    return "".join([*kept, text[reached:]])


def _visible(text: str) -> str:
    """`text` as a person sees it. What came with it unseen is unlikely to be in the log too."""
    unmarked = re.sub(_UNSEEN, "", text)
    seen = "".join(c for c in unmarked if c.isspace() or category(c) not in ("Cc", "Cf"))
    return text if seen == text else seen.strip()


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))


def _escaped(text: str) -> str:
    """A pattern for `text`, however Python, JSON, URLs, HTML or a shell quote it.

    Encoders disagree on which characters to escape, so each character may take any of its forms.
    """
    parts: list[str] = []
    for char, repeats in groupby(text):
        count = len(list(repeats))
        if _is_plain(char):
            parts += char * count
        elif char == "\\":  # As one run, since there are many ways to divide one.
            parts.append(f"(?:{'|'.join(_forms(char))}){{{count},{count * _SLASHES_MAX}}}")
        else:
            parts.append(f"(?:{_SLASH}{{0,{_SLASHES_MAX}}}(?:{'|'.join(_forms(char))})){{{count}}}")
    return f"{_UNSEEN}*".join(parts)


def _is_plain(char: str) -> bool:
    return char.isascii() and char.isalnum()


def _forms(char: str) -> Iterator[str]:
    """Patterns for one character, longest first. They come after any number of backslashes."""
    code, data, slashes = ord(char), char.encode(), f"{_SLASH}{{1,{_SLASHES_MAX}}}"
    units = char.encode("utf-16-be").hex(" ", 2).split()
    names = [name.rstrip(";") for name, named in html5.items() if named == char]
    entities = dict.fromkeys([f"#0*{code}", f"#x0*{code:x}", *names])
    yield f"&(?:amp;)?(?i:{'|'.join(entities)});"
    yield "".join(f"%(?:25)?(?i:{byte:02x})" for byte in data)
    if char != "\\":
        escapes = [
            slashes.join(f"u{unit}" for unit in units),
            slashes.join(f"x{byte:02x}" for byte in data),
            f"x{code:02x}|u{code:08x}",
        ]
        yield f"{_SLASH}(?i:{'|'.join(escapes)})"
    if char in _SHORT_FORMS:
        yield _SHORT_FORMS[char]
    yield re.escape(char)


def _encoded(text: str) -> Iterator[str]:
    """The text as bytes (matched as Latin-1), in hex, and inside longer base64."""
    data = text.encode()
    yield from (data.decode("latin-1"), data.hex(), data.hex().upper())
    yield text.encode("utf-16-le").decode("latin-1")
    for skipped in range(3):  # Only whole groups of three bytes are free of their neighbours.
        groups = data[skipped:][: (len(data) - skipped) // 3 * 3]
        if len(groups) >= _PART_CHARS_MIN:
            yield from (b64encode(groups).decode(), urlsafe_b64encode(groups).decode())


def _shortened(text: str) -> str:
    """A pattern for the beginning or end of `text` beside "...", as errors abbreviate values."""
    lengths = range(_PART_CHARS_MIN, min(len(text), _PART_CHARS_MAX))
    beginnings = _any_of({text, *(text[:length] for length in lengths)})
    ends = _any_of({text, *(text[-length:] for length in lengths)})
    return rf"(?:{beginnings})(?=\.\.\.|…)|(?:(?<=\.\.\.)|(?<=…))(?:{ends})"


Leaf: TypeAlias = tuple[int, int]
"""A string in a thread: its event's position, and its turn among that event's strings."""

Finding: TypeAlias = tuple[Leaf, Span]


class Stream:
    """The strings that follow each other in one place, such as a task's progress or a channel.

    A string may go on where the last one ended, or repeat it and add to it.
    """

    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        self._tail = ""
        """The end of the strings so far, long enough to hold all but the end of the secret."""
        self._chunks: deque[tuple[Leaf, int]] = deque(maxlen=secret.longest)
        self._latest = ""
        self._versions: deque[tuple[Leaf, int]] = deque(maxlen=secret.longest)
        """The strings that the latest one grew from, and itself, each with its length."""

    def copy(self) -> "Stream":
        twin = copy(self)
        twin._chunks, twin._versions = self._chunks.copy(), self._versions.copy()
        return twin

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


Place: TypeAlias = KeyPath
"""What a value is part of, then the keys that lead to it. It names a stream of strings."""


class Irreplaceable(Exception):
    """The secret is something that `REDACTED` cannot stand for. The argument says what."""


class Scrubber(Traversal):
    """Scrubs values. `edit` gives each string's new form, and is called in a repeatable order."""

    def __init__(self, secret: Secret, edit: Callable[[Place, str], str]) -> None:
        self._secret, self._edit = secret, edit

    def keys(self, keys: dict[str, Wire]) -> Iterable[tuple[str, str]]:
        """No two keys become one."""
        taken = set()
        for key in keys:
            if (new := self._secret.hide(key)) != key:
                while new in keys or new in taken:
                    new += REDACTED
                taken.add(new)
            yield key, new

    def text(self, text: str, path: Place) -> str:
        return self._edit(path, text)

    def type_name(self, name: str, path: Place) -> str:
        return self._edit(path, name)

    def binary(self, data: bytes, path: Place) -> bytes:
        return self._edit(path, data.decode("latin-1")).encode("latin-1")

    def number(self, number: float) -> float:
        if str(number) == self._secret.text:
            raise Irreplaceable("a number")
        return number

    def scalar(self, tag: str, data: Wire) -> Wire:
        text = self._secret.text
        if text == data or (tag == "int" and text.isdecimal() and hex(int(text)) == data):
            raise Irreplaceable(f"a value of type {tag}")
        return data

    def change(
        self, op: str, operand: Wire, old: Wire, scrubbed_old: Wire, place: Place
    ) -> tuple[str, Wire]:
        """The change that takes `scrubbed_old` to the scrubbed outcome of this change to `old`."""
        if op in ("overwrite", "append"):
            return op, self.value(operand, place)
        if op == "splice":
            start, stop, items, tail = operand
            return op, [start, stop, self.value(items, place), tail]
        if op == "edit" and TAG not in old and TAG not in operand[0]:
            return op, self._edits(operand[0], operand[1], old, scrubbed_old, place)
        # A piece of a string, or of a tagged value, means nothing without the rest.
        new = patch(old, op, operand)
        scrubbed = self.value(new, place)
        untouched = (scrubbed_old, scrubbed) == (old, new)
        return (op, operand) if untouched else diff(scrubbed_old, scrubbed)

    def _edits(
        self, edits: Wire, dropped: list[str], old: Wire, scrubbed_old: Wire, place: Place
    ) -> Wire:
        names = dict(self.keys(old | edits))
        changes = {}
        for key, (op, operand) in edits.items():
            before = old.get(key), scrubbed_old.get(names[key])
            changes[names[key]] = list(self.change(op, operand, *before, (*place, key)))
        return [changes, [names[key] for key in dropped]]
