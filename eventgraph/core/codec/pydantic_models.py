"""What a pydantic model needs beyond the dict of its fields.

Most models are stored as that dict, like any record. One that needs more is stored under the tag
`MODEL`, as `{"fields": dict}` with these notes, each a list of field names:

    unset        the fields that were not given, where their values do not tell
    defaults     those that hold a default which their type hint does not allow
    serialized   those that hold what the model's own serializer made of a foreign value
    dump         the one of those that holds the dump of the whole model, if that was needed

A serializer may round, mask or drop things. So it is used only for a field that cannot be stored
otherwise, and only if validating its output gives the same value again.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from typing import Any

from eventgraph.core.codec.records import PydanticClass, RecordShape, is_default, without_name
from eventgraph.core.codec.shapes import ANY, dict_wire
from eventgraph.core.codec.wire import (
    BY_TYPE,
    MODEL,
    FrozenDict,
    FrozenList,
    Mismatch,
    Reading,
    TooDeep,
    Wire,
    WrongType,
    deeper,
    tag_of,
    tagged,
)

Notes = dict[str, list[str]]

_THAWED: dict[type, type] = {FrozenList: list, FrozenDict: dict}


class ModelShape(RecordShape):
    def __init__(self, record: PydanticClass) -> None:
        super().__init__(record)
        self._model = record
        self._infos = record.infos

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if not self._holds(value):
            raise WrongType(self.name, value)
        parts, inner = self.parts(value), deeper(depth)
        stored: dict[str, Wire] = {}
        refused: dict[str, Mismatch] = {}
        for name, part in parts.items():
            try:
                stored[name] = self.fields.get(name, ANY).encode(part, inner)
            except TooDeep:
                raise
            except Mismatch as mismatch:
                stored[name], refused[name] = None, mismatch.within(f".{name}")
        notes = self._store_refused(value, parts, refused, stored, inner) if refused else {}
        given = value.__pydantic_fields_set__
        for name, info in self._infos.items():
            if (name in given) == is_default(parts[name], info):
                notes["unset"] = [name for name in self._infos if name not in given]
                break
        wire = dict_wire(list(stored.items()))
        return tagged(MODEL, {"fields": wire, **notes}) if notes else wire

    def decode(self, wire: Wire, reading: Reading) -> Any:
        if tag_of(bare := without_name(self, wire)) != MODEL:
            return super().decode(wire, reading)
        notes = bare["v"]
        noted = self.with_notes(notes)
        noted.record = _Noted(self._model, notes)
        exact = Reading(frozen=reading.frozen)  # It was an instance, and is not validated again.
        value = RecordShape.decode(noted, notes["fields"], exact)
        reading.shareable &= exact.shareable and not ("serialized" in notes or "defaults" in notes)
        return value

    def _store_refused(
        self,
        value: Any,
        parts: dict[str, Any],
        refused: dict[str, Mismatch],
        stored: dict[str, Wire],
        depth: int,
    ) -> Notes:
        """Put the fields that their types refused into `stored`, or raise the first refusal."""
        notes: Notes = {}
        for name in refused:
            if name not in self._infos:
                raise refused[name]
            info, part = self._infos[name], parts[name]
            is_made = info.default_factory and name not in value.__pydantic_fields_set__
            if is_made or is_default(part, info):
                with suppress(Mismatch):
                    stored[name] = ANY.encode(part if is_made else _flat(part), depth)
                    notes.setdefault("defaults", []).append(name)
        if foreign := [name for name in refused if name not in notes.get("defaults", ())]:
            problem = None
            for data, how in _serializations(value, foreign):
                try:
                    wires = {name: ANY.encode(part, depth) for name, part in data.items()}
                except Mismatch:
                    continue
                read = {name: ANY.decode(wire, Reading()) for name, wire in wires.items()}
                problem = _problem(_Noted(self._model, notes | how), parts, read)
                if problem is None:
                    stored.update(wires)
                    return notes | how
            raise _explained(refused[foreign[0]], problem)
        return notes


def serialized(model: Any) -> Any:
    """A model as its own serializers spell it in JSON, or None if they cannot."""
    with suppress(Exception):
        return model.model_dump(mode="json", warnings=False)
    return None


def _serializations(model: Any, names: list[str]) -> Iterator[tuple[dict[str, Any], Notes]]:
    """The data that may stand for these fields, the smallest and most exact first."""
    options = {"by_alias": False, "round_trip": True, "warnings": False}
    for whole in (False, True):
        for mode in ("python", "json"):
            try:
                dump = model.model_dump(mode=mode, include=None if whole else set(names), **options)
                data = {names[0]: dump} if whole else {name: dump[name] for name in names}
            except Exception:  # A serializer is the user's code, and there may be none.
                continue
            how = {"serialized": names} | ({"dump": names[:1]} if whole else {})
            yield dict.fromkeys(names) | data, how


def _problem(noted: "_Noted", parts: dict[str, Any], data: dict[str, Any]) -> str | None:
    """Why `data` cannot stand for those of the parts, if it cannot."""
    try:
        rebuilt = noted.validated(parts | data)
        if all(_same(parts[name], rebuilt[name]) for name in data):
            return None
    except Exception as error:
        return f"the model does not validate what it serializes ({error})"
    return "what the model serializes comes back as another value"


def _explained(refusal: Mismatch, problem: str | None) -> Mismatch:
    if problem is None or isinstance(refusal, WrongType):
        return refusal
    return Mismatch(f"{refusal}. Here {problem}").within(refusal.path)


class _Noted(PydanticClass):
    """A model's class, with the notes of one stored value."""

    def __init__(self, record: PydanticClass, notes: Notes) -> None:
        vars(self).update(vars(record))
        self._notes = notes

    def restore(self, parts: dict[str, Any]) -> Any:
        for name in self._notes.get("defaults", ()):
            info = self.infos.get(name)
            if info and name in parts and _same(_flat(info.default), parts[name]):
                parts[name] = deepcopy(info.default)
        if "serialized" in self._notes:
            parts |= self.validated(parts)
        return super().restore(parts)

    def unset(self, fields: dict[str, Any]) -> set[str]:
        return set(self._notes["unset"]) if "unset" in self._notes else super().unset(fields)

    def validated(self, parts: dict[str, Any]) -> dict[str, Any]:
        """The values of the serialized fields. Validators get copies, which they may change."""
        names = [name for name in self._notes["serialized"] if name in parts]
        if dump := self._notes.get("dump"):
            source = parts[dump[0]]
        else:
            source = {k: v for k, v in parts.items() if k not in self._notes.get("defaults", ())}
        model = self.cls.model_validate(
            deepcopy(source), strict=False, by_name=True, by_alias=False
        )
        return {name: getattr(model, name) for name in names}


def _same(a: Any, b: Any) -> bool:
    """Whether two values are equal and of one type, also where `==` does not say."""
    if _THAWED.get(type(a), type(a)) is not _THAWED.get(type(b), type(b)):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(part, b[key]) for key, part in a.items())
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_same, a, b))
    if type(a) in BY_TYPE or a is b:
        return a is b or a == b or (a != a and b != b)
    if _has_fields(a):
        return _same(_attributes(a), _attributes(b))
    if callable(getattr(type(a), "equals", None)):  # A table of pandas, Polars or Arrow.
        return bool(a.equals(b))
    if hasattr(a, "dtype") and hasattr(a, "tolist"):  # An array.
        return a.dtype == b.dtype and a.shape == b.shape and _same(a.tolist(), b.tolist())
    if not any("__eq__" in vars(base) for base in type(a).__mro__[:-1]):
        return _same(a.__getstate__(), b.__getstate__())
    return bool(a == b)


def _flat(default: Any) -> Any:
    """A default as plain data. Its class still has the original, which a reader gets again."""
    if isinstance(default, Enum):
        return default.value
    if _has_fields(default):
        return _flat(_attributes(default))
    if type(default) is dict:
        return {_flat(key): _flat(part) for key, part in default.items()}
    return type(default)(map(_flat, default)) if type(default) in (list, tuple) else default


def _has_fields(value: Any) -> bool:
    return hasattr(type(value), "model_fields") or hasattr(type(value), "__dataclass_fields__")


def _attributes(record: Any) -> dict[str, Any]:
    if names := getattr(record, "__dataclass_fields__", None):
        return {name: getattr(record, name, None) for name in names}
    return dict(iter(record))
