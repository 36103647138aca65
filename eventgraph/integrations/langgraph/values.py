"""LangGraph's values as stored data, and back.

LangGraph's serializer decides what a value is. Its MessagePack is unpacked with nothing imported,
and each object becomes its data under the `as` tag, which every reader shows as plain data:

    Point(x=1)   ->   {"$": "as", "v": ["2 shapes Point", {"x": 1}]}

The name holds the serializer's code for that kind of object, and then what it stores beside the
data. Bytes of any other format, such as an encrypted one, are kept as they are.
"""

import re
import sys
from dataclasses import is_dataclass
from enum import Enum
from hashlib import sha256
from typing import Any

import msgspec
import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send

from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import NAMED, TAG, TooDeep, Wire, tagged, to_json
from eventgraph.integrations.langgraph.messages import MARK, message_fields, message_wire

KEYS_WALKED_MAX = 64
"""A dict with more keys is treated as one value, which is quicker than going through them."""

_FOREIGN = "bytes "
"""Precedes the serializer's name for a format that is not looked into."""
_DEPTH_MAX = 48
"""Leaves room for the tags, and for the records and changes that hold a value."""
_LAST_NAMED_CODE = 5
"""The codes up to this one hold a module, a class, the data and perhaps a method."""
_MODEL_CODE, _MODEL_METHOD = 5, "model_validate_json"
_PRINT_BYTES_MAX = 4096
_SCALARS = frozenset({str, int, float, bool, type(None), bytes})
_MESSAGES: frozenset[Any] = frozenset({AIMessage, HumanMessage, SystemMessage, ToolMessage})
_MESSAGE_FIELDS: dict[str, tuple[Any, dict[str, None]]] = {
    cls.__name__: (cls, dict.fromkeys(cls.model_fields)) for cls in _MESSAGES
}
_TAG_OR_MARK = re.compile(b'"[$]":|"%b":' % MARK.encode())
_ANY_KEYS = ormsgpack.OPT_NON_STR_KEYS
_ONLY_BUILT_INS = (
    ormsgpack.OPT_PASSTHROUGH_BIG_INT
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)


class GuardedSerializer(JsonPlusSerializer):
    """LangGraph's strict serializer. `decode` adds the data classes that the program has loaded.

    So a user's own classes come back, while a log can have nothing imported and no function called.
    """

    def __init__(self) -> None:
        super().__init__(allowed_msgpack_modules=None)


def _is_loaded_data_class(module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    marks = "__pydantic_fields__", "__fields__", "_fields", "get_secret_value"
    return isinstance(cls, type) and (
        is_dataclass(cls) or issubclass(cls, Enum) or any(hasattr(cls, mark) for mark in marks)
    )


# From objects to stored data


def encode(serde: SerializerProtocol, value: Any) -> Wire:
    return from_serialized(*serde.dumps_typed(value))


def from_serialized(format: str, data: bytes) -> Wire:
    if format == "null":
        return None
    if format == "msgpack":
        try:
            return _stored(unpack(data), 0)
        except TooDeep:
            pass
    return tagged(NAMED, [_FOREIGN + format, ANY.encode(bytes(data))])


def unpack(data: bytes) -> Any:
    """Each object is left as a tuple of its code and its bytes. No other value is a tuple."""
    return ormsgpack.unpackb(data, ext_hook=lambda code, body: (code, body), option=_ANY_KEYS)


def from_unpacked(value: Any) -> Wire:
    try:
        return _stored(value, 0)
    except TooDeep:
        return from_serialized("msgpack", ormsgpack.packb(_repacked(value), option=_ANY_KEYS))


def _repacked(value: Any) -> Any:
    if type(value) is tuple:
        return ormsgpack.Ext(*value)
    if type(value) is dict:
        return {key: _repacked(item) for key, item in value.items()}
    return [_repacked(item) for item in value] if type(value) is list else value


def _stored(value: Any, depth: int) -> Wire:
    kind = type(value)
    if kind is str or value is None:
        return value
    if depth > _DEPTH_MAX:
        raise TooDeep(_DEPTH_MAX)
    if kind is list:
        return [_stored(item, depth + 1) for item in value]
    if kind is dict:
        if _has_plain_keys(value):
            return {key: _stored(item, depth + 1) for key, item in value.items()}
        pairs = [[ANY.encode(key), _stored(item, depth + 2)] for key, item in value.items()]
        return tagged("dict", pairs)
    return _stored_object(value[0], value[1], depth + 1) if kind is tuple else ANY.encode(value)


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    return TAG not in value and MARK not in value and all(type(key) is str for key in value)


def _stored_object(code: int, body: bytes, depth: int) -> Wire:
    data, names = unpack(body), []
    if code <= _LAST_NAMED_CODE:
        module, name, data, *method = data
        names = [module, name, *method]
    wire = _stored(data, depth)
    if code == _MODEL_CODE and (message := message_wire(names[0], names[1], wire)):
        return message
    return tagged(NAMED, [" ".join([str(code), *names]), wire])


class Encoder:
    """Encodes one thread's values, and only those parts of them that it has not lately seen.

    A part is known by its content, never by its identity, so a change in place is noticed. Reading
    that content is many times quicker than serializing it. A known part gives the same stored
    object again, which makes comparing two versions of a chat quick too.
    """

    def __init__(self) -> None:
        self._recent: dict[bytes, Wire] = {}
        self._older: dict[bytes, Wire] = {}

    def age(self) -> None:
        """Forget the parts that have not been seen since the last call."""
        self._older, self._recent = self._recent, {}

    def encode(self, serde: SerializerProtocol, value: Any) -> Wire:
        def content_of(part: Any) -> Any:
            if type(part) in _MESSAGES:
                return [_OBJECT, type(part).__name__, part.__dict__, part.__pydantic_extra__]
            return [_OBJECT, *serde.dumps_typed(part)]

        def fingerprint(part: Any) -> bytes | None:
            try:
                packed = ormsgpack.packb(part, default=content_of, option=_ONLY_BUILT_INS)
            except TypeError:
                return None
            return packed if len(packed) <= _PRINT_BYTES_MAX else sha256(packed).digest()

        def whole(part: Any) -> Wire:
            if type(part) is Send and is_readable:
                name, (node, _, *rest) = encode(serde, Send(part.node, None, timeout=part.timeout))[
                    "v"
                ]
                return tagged(NAMED, [name, [node, in_parts(part.arg, 1), *rest]])
            if type(part) is bytearray or (key := fingerprint(part)) is None:  # It packs as bytes.
                return encode(serde, part)
            wire = recent.get(key) or older.get(key)
            if wire is None:
                wire = encode(serde, part)
                if fingerprint(part) != key:  # The next node is changing it.
                    return wire
            recent[key] = wire
            return wire

        def in_parts(part: Any, depth: int) -> Wire:
            if type(part) is list and part and type(part[0]) not in _SCALARS:
                return [whole(item) for item in part.copy()]
            is_small_dict = type(part) is dict and len(part) <= KEYS_WALKED_MAX
            if is_small_dict and is_readable and depth < 3 and _has_plain_keys(part):
                return {key: in_parts(item, depth + 1) for key, item in part.copy().items()}
            return whole(part)

        recent, older = self._recent, self._older
        is_readable = type(serde) in (GuardedSerializer, JsonPlusSerializer)
        return None if value is None else in_parts(value, 0)


_OBJECT = ormsgpack.Ext(0, b"")
"""Marks an object in a fingerprint, so that no list can pass for one."""


# From stored data to objects


def decode(serde: SerializerProtocol, wire: Wire) -> Any:
    if wire is None:
        return None
    is_chat = type(wire) is list and wire and type(wire[-1]) is dict and MARK in wire[-1]
    if is_chat and isinstance(serde, GuardedSerializer):
        return [_plain_message(item) or decode(serde, item) for item in wire]
    packer = _Repacker()
    try:
        data = ormsgpack.packb(packer.value(wire), option=_ANY_KEYS)
    except _HasForeignBytes:
        return _decode_in_parts(serde, wire)
    return _allowing(serde, packer.classes).loads_typed(("msgpack", data))


def _plain_message(wire: Wire) -> Any:
    """The message, if it holds only JSON. Validating a chat anew would be most of a turn's cost."""
    if type(wire) is not dict or MARK not in wire:
        return None
    _, name, fields = message_fields(wire)
    cls, order = _MESSAGE_FIELDS[name]
    if fields.keys() != order.keys() or cls.__private_attributes__:
        return None
    if _TAG_OR_MARK.search(text := to_json(order | fields)):
        return None
    message = cls.__new__(cls)
    message.__setstate__(
        {
            "__dict__": msgspec.json.decode(text),
            "__pydantic_extra__": {},
            "__pydantic_private__": None,
            "__pydantic_fields_set__": set(order),
        }
    )
    return message


def _allowing(serde: SerializerProtocol, classes: set[tuple[str, str]]) -> SerializerProtocol:
    if isinstance(serde, GuardedSerializer) and classes:
        return serde.with_msgpack_allowlist(c for c in classes if _is_loaded_data_class(*c))
    return serde


def _classes_in(data: bytes) -> set[tuple[str, str]]:
    found = set()

    def note(code: int, body: bytes) -> None:
        parts = ormsgpack.unpackb(body, ext_hook=note, option=_ANY_KEYS)
        if code <= _LAST_NAMED_CODE:
            found.add((parts[0], parts[1]))

    ormsgpack.unpackb(data, ext_hook=note, option=_ANY_KEYS)
    return found


def _decode_in_parts(serde: SerializerProtocol, wire: Wire) -> Any:
    """Such bytes stand only where `Encoder` takes a value apart."""
    match wire:
        case list():
            return [decode(serde, item) for item in wire]
        case {"$": _, "v": [name, data]} if name.startswith(_FOREIGN):
            format, body = name.removeprefix(_FOREIGN), plain(data)
            classes = _classes_in(body) if format == "msgpack" else set()
            return _allowing(serde, classes).loads_typed((format, body))
        case {"$": _, "v": [_, [node, argument, *timeout]]}:
            limit = decode(serde, timeout[0]) if timeout else None
            return Send(node, decode(serde, argument), timeout=limit)
    return {key: decode(serde, item) for key, item in wire.items()}


class _HasForeignBytes(Exception):
    pass


class _Repacker:
    """Turns stored data into what packs as the serializer's MessagePack, and notes its classes."""

    def __init__(self) -> None:
        self.classes: set[tuple[str, str]] = set()

    def value(self, wire: Wire) -> Any:
        if type(wire) is list:
            return [self.value(item) if type(item) in (list, dict) else item for item in wire]
        if type(wire) is not dict:
            return wire
        if MARK in wire:
            module, name, fields = message_fields(wire)
            return _packed(_MODEL_CODE, [module, name, self._fields(fields), _MODEL_METHOD])
        if (tag := wire.get(TAG)) is None:
            return self._fields(wire)
        if tag == "dict":
            return {plain(key): self.value(item) for key, item in wire["v"]}
        return self._object(*wire["v"]) if tag == NAMED else plain(wire)

    def _fields(self, wire: dict[str, Wire]) -> dict[str, Any]:
        return {
            key: self.value(item) if item and type(item) is not str else item
            for key, item in wire.items()
        }

    def _object(self, name: str, data: Wire) -> ormsgpack.Ext:
        if name.startswith(_FOREIGN):
            raise _HasForeignBytes
        code, *names = name.split(" ")
        if not names:
            return _packed(int(code), self.value(data))
        self.classes.add((names[0], names[1]))
        return _packed(int(code), [*names[:2], self.value(data), *names[2:]])


def _packed(code: int, data: Any) -> ormsgpack.Ext:
    return ormsgpack.Ext(code, ormsgpack.packb(data, option=_ANY_KEYS))
