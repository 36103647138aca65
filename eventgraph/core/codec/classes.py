"""How each family of record classes (dataclass, Struct, pydantic, NamedTuple) is taken apart."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any, Union

import msgspec

from eventgraph.core.codec.hints import hints_of
from eventgraph.core.codec.wire import Mismatch

_ATOMS = frozenset({str, int, float, bool, type(None)})


class RecordClass:
    """A NamedTuple, and the base of the other families."""

    frozen = True
    takes_extra_fields = False
    validates_json = False
    """Whether `validate` wants outside data as it came, and not converted field by field."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.constants: Mapping[str, Any] = {}
        """Stored beside the fields, to tell this class from others in a union."""

    def fields(self) -> Mapping[str, bool]:
        """Each field's name, and whether it is required."""
        return {name: name not in self.cls._field_defaults for name in self.cls._fields}

    def hints(self) -> Mapping[str, Any]:
        return hints_of(self.cls)

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(value, name) for name in names}

    def validate(self, parts: dict[str, Any]) -> Any:
        """Build an instance from outside data, with the class's own checks and conversions."""
        return self.cls(**parts)

    def restore(self, parts: dict[str, Any]) -> Any:
        """Build the instance that `parts` came from: its fields are not converted again."""
        return self.cls(**parts)


class _Dataclass(RecordClass):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.frozen = cls.__dataclass_params__.frozen
        self._derived = {field.name for field in dataclasses.fields(cls) if not field.init}

    def fields(self) -> Mapping[str, bool]:
        return {
            field.name: field.init and field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(self.cls)
        }

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        parts = super().parts(value, names)
        for name in getattr(value, "__dict__", parts).keys() - parts.keys():
            derived = isinstance(getattr(self.cls, name, None), cached_property)
            if not derived and name != "__orig_class__":
                _check_kept(name, vars(value), vars(self.restore(parts)))
        return parts

    def validate(self, parts: dict[str, Any]) -> Any:
        return self.cls(**{k: v for k, v in parts.items() if k not in self._derived})

    def restore(self, parts: dict[str, Any]) -> Any:
        try:
            value = self.validate(_scratch(self.cls, parts))
        except Exception:  # It needs an InitVar, or its __post_init__ rejects its own output.
            value = object.__new__(self.cls)
        for name, part in parts.items():
            object.__setattr__(value, name, part)
        return value


class _Struct(RecordClass):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        config = cls.__struct_config__
        self.frozen = config.frozen
        if config.tag is not None:
            self.constants = {config.tag_field: config.tag}
        # `msgspec.structs.fields` fails on a class that names itself from inside a function.
        last_first = reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__)
        self._defaults = dict(zip(*last_first, strict=False))
        self._omitted = self._defaults if config.omit_defaults else {}

    def fields(self) -> Mapping[str, bool]:
        return {
            name: self._defaults.get(name, msgspec.NODEFAULT) is msgspec.NODEFAULT
            for name in self.cls.__struct_fields__
        }

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        parts = super().parts(value, names)
        return {
            name: part
            for name, part in parts.items()
            if part is not msgspec.UNSET and part is not self._omitted.get(name, msgspec.UNSET)
        }

    def restore(self, parts: dict[str, Any]) -> Any:
        value = self.cls(**_scratch(self.cls, parts))
        if hasattr(self.cls, "__post_init__"):
            for name, part in parts.items():
                msgspec.structs.force_setattr(value, name, part)
        return value


class _Pydantic(RecordClass):
    validates_json = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.frozen = bool(cls.model_config.get("frozen")) and not cls.__private_attributes__
        self.takes_extra_fields = cls.model_config.get("extra") == "allow"

    def fields(self) -> Mapping[str, bool]:
        return {name: field.is_required() for name, field in self.cls.model_fields.items()}

    def hints(self) -> Mapping[str, Any]:
        self.cls.model_rebuild(raise_errors=False)
        hints = {name: field.annotation for name, field in self.cls.model_fields.items()}
        if self.cls.model_config.get("use_enum_values"):
            return {name: Union[hint, Any] for name, hint in hints.items()}  # noqa: UP007
        return hints

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        parts = super().parts(value, names) | (value.__pydantic_extra__ or {})
        if private := value.__pydantic_private__:
            restored = self.restore(parts).__pydantic_private__
            for name in private:
                _check_kept(name, private, restored)
        return parts

    def validate(self, parts: Any) -> Any:
        return self.cls.model_validate(parts, by_name=True)

    def restore(self, parts: dict[str, Any]) -> Any:
        value = self.cls.__new__(self.cls)
        self._fill(value, _scratch(self.cls, parts), None)
        if self.cls.__pydantic_post_init__:  # It sets the private attributes up.
            value.model_post_init(None)
            self._fill(value, parts, value.__pydantic_private__)
        return value

    def _fill(self, value: Any, parts: dict[str, Any], private: dict[str, Any] | None) -> None:
        declared = self.cls.model_fields
        fields = {
            name: parts[name] if name in parts else field.get_default(call_default_factory=True)
            for name, field in declared.items()
        }
        extra = {name: part for name, part in parts.items() if name not in declared}
        # Which fields were set is not stored. One that holds its default is taken to be unset.
        unset = {name for name, field in declared.items() if _is_default(fields[name], field)}
        value.__setstate__(
            {
                "__dict__": fields,
                "__pydantic_fields_set__": parts.keys() - unset,
                "__pydantic_extra__": extra if self.takes_extra_fields else None,
                "__pydantic_private__": private,
            }
        )


def _is_default(part: Any, field: Any) -> bool:
    if field.default_factory in (list, dict, set):
        return not part
    return isinstance(part, type(field.default)) and bool(part == field.default)


def _check_kept(name: str, original: Mapping[str, Any], restored: Mapping[str, Any]) -> None:
    """An attribute that is no field must be one that building the object sets up again."""
    value = original[name]
    comparable = any("__eq__" in vars(base) for base in type(value).__mro__[:-1])
    if name not in restored or (comparable and (restored[name] == value) is not True):
        raise Mismatch(f"its attribute {name!r} would be lost; make it a field")


def _scratch(cls: type, parts: dict[str, Any]) -> dict[str, Any]:
    """Arguments that a post-init hook may change in place without harming the stored fields."""
    hooked = hasattr(cls, "__post_init__") or getattr(cls, "__pydantic_post_init__", None)
    if not hooked:
        return parts
    return {name: part if type(part) in _ATOMS else deepcopy(part) for name, part in parts.items()}


def record_class(cls: type) -> RecordClass | None:
    """The family that `cls` belongs to, if any."""
    if issubclass(cls, msgspec.Struct):
        return _Struct(cls)
    if dataclasses.is_dataclass(cls):
        return _Dataclass(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return RecordClass(cls)
    pydantic = sys.modules.get("pydantic")  # Whoever has a model has imported it.
    if pydantic and issubclass(cls, pydantic.BaseModel):
        return _Pydantic(cls)
    return None
