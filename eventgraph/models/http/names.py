"""Names that both vendors accept for a tool."""

import re
from zlib import crc32

NAME_CHARS_MAX = 64


def acceptable_name(name: str, chars_max: int = NAME_CHARS_MAX) -> str:
    """`name` in letters, digits, `_` and `-`. One that is too long ends in a checksum of it."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_"
    return plain if len(plain) <= chars_max else distinct_name(name, chars_max)


def distinct_name(name: str, chars_max: int = NAME_CHARS_MAX) -> str:
    """An acceptable name that tells `name` from those that read alike once made acceptable."""
    checksum = f"_{crc32(ascii(name).encode()):08x}"
    return acceptable_name(name[: chars_max - len(checksum)], chars_max) + checksum
