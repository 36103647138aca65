"""Searching by meaning, with vectors from a function of the user's."""

from collections.abc import Callable, Sequence
from typing import Any

from eventgraph.core.errors import InvalidArgument

try:
    import numpy
except ImportError as error:
    from eventgraph.extras import missing_extra

    raise missing_extra("embeddings", "A search by embeddings") from error

_TEXTS_AT_ONCE = 64


class Embedder:
    """A vector is stored at length 1, as little-endian 32-bit floats."""

    def __init__(self, function: Callable[[list[str]], Any], model: str) -> None:
        self._function, self.model = function, model

    def __call__(self, texts: Sequence[str]) -> list[bytes]:
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        return [v for at in starts for v in self._batch(list(texts[at : at + _TEXTS_AT_ONCE]))]

    def _batch(self, texts: list[str]) -> list[bytes]:
        given = self._function(texts)
        try:
            rows = numpy.asarray(given, dtype="<f4")
        except (TypeError, ValueError):
            rows = numpy.empty(0)
        if rows.ndim != 2 or len(rows) != len(texts) or not numpy.isfinite(rows).all():
            raise InvalidArgument(
                "The embedding function must give a list of numbers for each text, all of one "
                f"length. For {len(texts)} it gave {given!r:.80}."
            )
        lengths = numpy.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
        return [row.astype("<f4").tobytes() for row in rows / lengths]

    def nearest(self, question: bytes, vectors: Sequence[bytes]) -> list[int]:
        """The indexes of the vectors that point the question's way at all, the closest first."""
        if any(len(vector) != len(question) for vector in vectors):
            raise InvalidArgument(
                f"The stored vectors of {self.model!r} have another length than the function now "
                "gives. Give `embed_with` a new `model` name, and they are made anew."
            )
        wanted = numpy.frombuffer(question, "<f4")
        cosines = numpy.frombuffer(b"".join(vectors), "<f4").reshape(-1, len(wanted)) @ wanted
        return list(numpy.argsort(-cosines, kind="stable")[: (cosines > 0).sum()].tolist())
