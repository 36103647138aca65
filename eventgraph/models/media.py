"""Images and documents, and reading them from the content parts of OpenAI's two APIs."""

import binascii
import mimetypes
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import Self
from urllib.parse import unquote_to_bytes

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from eventgraph.core.charsets import as_unicode_file
from eventgraph.core.errors import InvalidArgument, LimitExceeded

MEDIA_BYTES_MAX = 32 * 2**20
PDF = "application/pdf"

_MEDIA_TYPE = re.compile(r"[\w.+-]+/([\w.+-]+|\*)", re.ASCII)
_MAY_BE_TEXT = re.compile(
    r"application/(x-.+|sql|toml|javascript|vnd\.ms-excel)|message/.+|video/mp2t"
)
"""What systems make of the names of code, mail and tables. On Windows a CSV file is Excel's."""
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    PDF: rb"%PDF-",
}


class Media(Struct, frozen=True, omit_defaults=True):
    """An image or a document in a message. It has either `data`, of up to 32 MiB, or a `url`."""

    type: str
    """Its media type, such as `image/png` or `application/pdf`."""
    data: bytes = b""
    name: str = ""
    """The name of its file, if it has one."""
    url: str = ""
    """Where one that has no `data` is. The server is given the address: we never fetch it."""
    detail: str = ""
    """How closely OpenAI's models look at an image, such as `low` or `high`."""

    def __post_init__(self) -> None:
        data: object = self.data
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidArgument(f"The data of a Media is bytes, not {type(data).__name__}.")
        plain_type = str(self.type).partition(";")[0].strip().lower()
        if not _MEDIA_TYPE.fullmatch(plain_type):
            raise InvalidArgument(f"{self.type!r:.80} is not a media type, such as 'image/png'.")
        force_setattr(self, "type", plain_type)
        force_setattr(self, "data", bytes(data))
        _check_size(len(self.data))
        if bool(self.data) == bool(self.url):
            raise InvalidArgument("A Media needs either data that is not empty, or a url.")
        if self.url and not self.url.lower().startswith(("https://", "http://")):
            raise InvalidArgument(
                f"{self.url!r:.80} is not an HTTP URL. For a file, use Media.from_file(path)."
            )

    def __repr__(self) -> str:
        name = f" {self.name!r:.200}" if self.name else ""
        source = f"at {self.url!r:.200}" if self.url else f"of {len(self.data):,} bytes"
        return f"<Media {self.type}{name} {source}>"

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file. Its type is told from its first bytes, or else from its name."""
        file = Path(path)
        _check_size(file.stat().st_size)
        data = file.read_bytes()
        return cls(_type_of(data, file.name), data, file.name)


def _check_size(size: int) -> None:
    if size > MEDIA_BYTES_MAX:
        raise LimitExceeded(
            f"An image or document of {size:,} bytes is over the limit of {MEDIA_BYTES_MAX:,}. "
            "Shrink it or split it.",
            limit=MEDIA_BYTES_MAX,
        )


def _type_of(data: bytes, name: str) -> str:
    known = _type_by_signature(data) or mimetypes.guess_type(name)[0]
    if (known is None or _MAY_BE_TEXT.fullmatch(known)) and as_text(data) is not None:
        return "text/plain"
    return known or "application/octet-stream"


def _type_by_signature(data: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


def with_true_type(media: Media) -> Media:
    """`media` under the type that its data shows. Claude refuses a JPEG that is called a PNG."""
    shown = None if media.type.startswith("text/") else _type_by_signature(media.data)
    return media if shown in (None, media.type) else replace(media, type=shown)


def as_text(data: bytes) -> str | None:
    """None unless it is UTF-8 or has a byte-order mark. A wrong guess would garble the text."""
    file = as_unicode_file(data)
    return None if file is None else file.text


def base64_of(media: Media) -> str:
    """Its data, as JSON can carry it."""
    return b64encode(media.data).decode()


def url_of(media: Media) -> str:
    """Its address, or else a `data:` URL that holds it."""
    return media.url or f"data:{media.type};base64,{base64_of(media)}"


# Content parts.


def read_parts(parts: Iterable[object]) -> tuple[str, list[Media]]:
    """The text of a message's content parts, and the rest. Raises rather than drop a part."""
    text: list[str] = []
    media: list[Media] = []
    separator = ""
    for part in map(_read_part, parts):
        if isinstance(part, Media):
            media.append(part)
            separator = "\n" if text else ""  # The words on its two sides must not run together.
        else:
            text += separator, part
            separator = ""
    return "".join(text), media


def _read_part(part: object) -> str | Media:
    match part:
        case Media() | str():
            return part
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url), **image}} | {
            "type": "image_url" | "input_image",
            "image_url": str(url),
            **image,
        }:
            return _at(url, "image/*", detail=str(image.get("detail") or ""))
        case {"type": "file", "file": {**file}} | {"type": "input_file", **file}:
            name = str(file.get("filename") or "")
            if isinstance(address := file.get("file_url"), str):
                return _at(address, PDF, name=name)
            if isinstance(encoded := file.get("file_data"), str):
                if encoded.startswith("data:"):
                    return _at(encoded, PDF, name=name)
                data = _decoded(encoded)
                return Media(_type_of(data, name), data, name)
    raise InvalidArgument(
        "A content part is text, an image_url with its url, or a file with its file_data, "
        f"not {part!r:.80}."
    )


def _at(url: str, usual_type: str, *, name: str = "", detail: str = "") -> Media:
    """What a `data:` URL holds, or else a reference to the address."""
    if url[:5].lower() != "data:":
        guessed = mimetypes.guess_type(name or url.partition("?")[0])[0] or usual_type
        is_plausible = usual_type == PDF or guessed.startswith("image/")
        return Media(guessed if is_plausible else usual_type, name=name, url=url, detail=detail)
    head, _, payload = url[5:].partition(",")
    data = unquote_to_bytes(payload)
    if head.lower().endswith(";base64"):
        data = _decoded(data.decode("latin-1"))
    return Media(head.partition(";")[0] or _type_of(data, name), data, name, detail=detail)


def _decoded(encoded: str) -> bytes:
    try:
        return b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError) as problem:
        raise InvalidArgument(f"The data of a content part is not base64: {problem}.") from None
