"""How each family of record classes (dataclass, Struct, pydantic, NamedTuple) is taken apart."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Any, get_type_hints

import msgspec

from eventgraph.core.codec.wire import Mismatch


class RecordClass:
    """A NamedTuple, and the base of the other families."""

    frozen = True
    takes_extra_fields = False

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.constants: Mapping[str, Any] = {}
        """Stored beside the fields, to tell this class from others in a union."""

    def fields(self) -> Mapping[str, bool]:
        """Each field's name, and whether it is required."""
        return {name: name not in self.cls._field_defaults for name in self.cls._fields}

    def hints(self) -> Mapping[str, Any]:
        names = {self.cls.__name__: self.cls}
        return get_type_hints(self.cls, localns=names, include_extras=True)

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
        fields = msgspec.structs.fields(cls) if config.omit_defaults else ()
        self._omitted = {field.name: field.default for field in fields}

    def fields(self) -> Mapping[str, bool]:
        return {field.name: field.required for field in msgspec.structs.fields(self.cls)}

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
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.frozen = bool(cls.model_config.get("frozen")) and not cls.__private_attributes__
        self.takes_extra_fields = cls.model_config.get("extra") == "allow"

    def fields(self) -> Mapping[str, bool]:
        return {name: field.is_required() for name, field in self.cls.model_fields.items()}

    def hints(self) -> Mapping[str, Any]:
        self.cls.model_rebuild(raise_errors=False)
        return {name: field.annotation for name, field in self.cls.model_fields.items()}

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        parts = super().parts(value, names) | (value.__pydantic_extra__ or {})
        private = value.__pydantic_private__
        if private and private != self.restore(parts).__pydantic_private__:
            raise Mismatch("its private attributes would be lost; make them fields")
        return parts

    def validate(self, parts: dict[str, Any]) -> Any:
        return self.cls.model_validate(parts, by_name=True)

    def restore(self, parts: dict[str, Any]) -> Any:
        return self.cls.model_construct(**parts)


def _scratch(cls: type, parts: dict[str, Any]) -> dict[str, Any]:
    """Arguments that `__post_init__` may change in place without harming the stored fields."""
    if not hasattr(cls, "__post_init__"):
        return parts
    return {k: v.copy() if isinstance(v, list | dict | set) else v for k, v in parts.items()}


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
