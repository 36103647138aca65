"""Token counts."""

from msgspec import Struct
from msgspec.structs import astuple


class Usage(Struct, frozen=True, omit_defaults=True):
    """The tokens of some model calls. A count that a server did not report is None, never 0.

    `cached_tokens` are part of `input_tokens`, and `reasoning_tokens` of `output_tokens`.
    """

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cached_tokens: int | None = 0
    reasoning_tokens: int | None = 0

    @property
    def total_tokens(self) -> int | None:
        """Input plus output."""
        return _sum(self.input_tokens, self.output_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(_sum, astuple(self), astuple(other)))


def _sum(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b
