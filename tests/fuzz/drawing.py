"""Random values, and random harm to them."""

import struct
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from uuid import UUID
from zoneinfo import ZoneInfo

MARKS = [*"av$ 1.\"'\\/[]{}:,\n\r\t\0\x1a\x85é語😀\u2028\ufeff", "\\u", "data: ", "e\u0301"]
SURROGATES = ["\ud800", "\udcff"]
TAGS = ["as", "dict", "tuple", "set", "int", "float", "str", "bytes", "datetime", "timedelta"]
TAGS += ["decimal", "uuid", "path", "borrowed"]


def text(rng, marks=MARKS, most=6):
    return "".join(rng.choices(marks, k=rng.randint(0, most)))


def integer(rng):
    return rng.choice([1, -1]) * (
        2 ** rng.choice([0, 1, 2, 31, 53, 63, 64, 200]) - rng.randrange(3)
    )


def _float(rng):
    bits = struct.unpack("d", rng.randbytes(8))[0]
    return rng.choice([bits, bits, 1.0, -0.0, float("nan"), float("inf")])


def _moment(rng):
    offset = timedelta(seconds=rng.randint(1, 86_399), microseconds=rng.choice([0, 1]))
    offset *= rng.choice([1, -1])
    zones = [
        None,
        UTC,
        ZoneInfo("Europe/Paris"),
        timezone(offset),
        timezone(offset, _any_text(rng)),
    ]
    naive = datetime.min + (datetime.max - datetime.min) * rng.choice([0, rng.random()])
    return naive.replace(tzinfo=rng.choice(zones), fold=rng.randrange(2))


def _any_text(rng):
    return text(rng, MARKS + SURROGATES)


SCALARS = {
    type(None): lambda rng: None,
    bool: lambda rng: rng.random() < 0.5,
    int: integer,
    float: _float,
    str: _any_text,
    bytes: lambda rng: rng.randbytes(rng.randrange(5)),
    datetime: _moment,
    time: lambda rng: _moment(rng).timetz(),
    date: lambda rng: _moment(rng).date(),
    timedelta: lambda rng: timedelta.max * rng.uniform(-0.9, 0.9),
    Decimal: lambda rng: Decimal(rng.choice(["-0", "1.10", "1E+400", "NaN", "-Inf", "7"])),
    UUID: lambda rng: UUID(int=rng.getrandbits(128)),
    Path: lambda rng: Path(_any_text(rng)),
    PurePosixPath: lambda rng: PurePosixPath(_any_text(rng)),
    PureWindowsPath: lambda rng: PureWindowsPath(rng.choice(["c:", "//a/b/", ""]) + "a\\é"),
}


def several(rng, draw, most=3):
    return [draw() for _ in range(rng.randint(0, most))]


def value(rng, depth=3, *, hashable=False):
    """Anything that can be stored without a declared type."""
    if not depth or rng.random() < 0.5:
        return rng.choice(list(SCALARS.values()))(rng)
    kind = rng.choice([tuple, frozenset] if hashable else [tuple, frozenset, set, list, dict, dict])
    hashable |= kind in (set, frozenset)
    items = several(rng, lambda: value(rng, depth - 1, hashable=hashable))
    if kind is dict:
        return {rng.choice(["$", "v", value(rng, 1, hashable=True)]): item for item in items}
    return kind(items)


def json_data(rng, depth=2):
    """Often something that looks like one of the log's tagged values."""
    match rng.randrange(6 if depth else 3):
        case 0:
            return rng.choice([None, True, False, 0, 1, 2, -1, 1.0, 0.5, 1e308, integer(rng)])
        case 1:
            return text(rng)
        case 2:
            return rng.choice(["", "a", "1", "1.0", "2024-01-31", "10:00:00", "P1D", "sNaN", *TAGS])
        case 3:
            return several(rng, lambda: json_data(rng, depth - 1))
        case 4:
            return {"$": rng.choice(TAGS), "v": json_data(rng, depth - 1)}
    return dict(several(rng, lambda: (_key(rng), json_data(rng, depth - 1))))


def _key(rng):
    return rng.choice(["$", "v", "a", "1", "1.0", text(rng)])


def harm_data(rng, data):
    """Replace, drop, repeat or rename one part of JSON data, in place."""
    places = list(_places(data))
    if not places:
        return
    holder, key = rng.choice(places)
    other, other_key = rng.choice(places)
    twin = _copy(other[other_key])
    match rng.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(rng.randrange(len(holder)), _copy(holder[key]))
        case 1:
            holder[rng.choice([str(other_key), _key(rng)])] = holder.pop(key)
        case 2:
            holder[key] = twin
        case 3:  # One of the same type gets past more checks.
            holder[key] = _copy(
                rng.choice([h[k] for h, k in places if type(h[k]) is type(holder[key])])
            )
        case _:
            holder[key] = json_data(rng)


def _places(data):
    if isinstance(data, list | dict):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from _places(data[key])


def _copy(data):
    if isinstance(data, dict):
        return {key: _copy(item) for key, item in data.items()}
    return [*map(_copy, data)] if isinstance(data, list) else data


def harm_bytes(rng, data):
    start = rng.randint(0, len(data))
    end = rng.choice([start, start + 1, start + rng.randrange(40), len(data)])
    filler = rng.choice([b"", rng.randbytes(1), text(rng).encode(), data[start:end] * 2])
    return data[:start] + filler + data[end:]


def cut(rng, whole):
    """Pieces that add up to `whole`. Some may be empty."""
    ends = sorted(rng.choices(range(len(whole) + 1), k=rng.choice([0, 1, 5, len(whole) // 3])))
    return [whole[a:b] for a, b in zip([0, *ends], [*ends, len(whole)], strict=True)]


def saved(rng, content, encodings=("utf-16", "utf-16-le", "utf-16-be", "utf-32")):
    """The bytes that some editor would make of it, in UTF-8 or one of `encodings`."""
    encoding = rng.choice(["utf-8", "utf-8-sig", *encodings])
    lines = content + rng.choice(["", "\n", " \n\n"])
    return lines.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
