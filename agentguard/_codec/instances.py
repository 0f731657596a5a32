"""Taking instances of users' classes apart, and putting them together without calling their constructors.

Validators and ``__post_init__`` have already run on a saved value, and running them again could change it.
"""

import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any
from zlib import crc32

from agentguard._base.errors import CheckpointError
from agentguard._codec import annotations
from agentguard._codec.forms import Unsupported
from agentguard._codec.known import registered

State = dict[str, Any]


class Layout:
    """How the instances of one class are stored. ``kind`` and the parts are a stored format."""

    kind = ""

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def split(self, value: Any, storable: Callable[[Any], bool]) -> Iterable[Any]:
        """The parts to save. ``storable`` says whether a value that could be computed again is worth keeping."""
        return self.essence(value)

    def essence(self, value: Any) -> Iterable[Any]:
        """The parts that tell this value from another."""
        raise NotImplementedError

    def build(self, *parts: Any) -> Any:
        raise NotImplementedError

    def changed(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"the class {self.cls.__qualname__} has changed since a value of it was saved: {how}. "
            "Restore the class, or start over with fresh=True"
        )


class Converted(Layout):
    kind = "converted"

    def __init__(self, cls: Any, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        super().__init__(cls)
        self._encode, self._decode = encode, decode

    def essence(self, value: Any) -> Iterable[Any]:
        try:
            return (self._encode(value),)
        except Exception as error:
            raise Unsupported(f"its encode function raised {type(error).__name__}") from error

    def build(self, *parts: Any) -> Any:
        [saved] = parts
        try:
            value = self._decode(saved)
        except Exception as error:
            raise self.changed(f"its decode function raised {type(error).__name__}") from error
        if type(value) is not self.cls:
            raise CheckpointError(f"the decode function of {self.cls.__qualname__} returned {type(value).__name__}")
        return value


class Member(Layout):
    kind = "enum"

    def essence(self, value: Any) -> Iterable[Any]:
        if self.cls.__members__.get(value.name) is not value:
            raise Unsupported("it is not one of the enum's declared members; use its value instead")
        return (value.name,)

    def build(self, *parts: Any) -> Any:
        [name] = parts
        if name not in self.cls.__members__:
            raise self.changed(f"it has no member {name!r}")
        return self.cls[name]


class Flags(Layout):
    kind = "flag"

    def essence(self, value: Any) -> Iterable[Any]:
        names, unnamed = [], value.value
        for member in value:
            if member is not None:
                names.append(member.name)
                unnamed &= ~member.value
        return unnamed, *sorted(names)

    def build(self, *parts: Any) -> Any:
        bits, *names = parts
        for name in names:
            bits |= Member(self.cls).build(name).value
        return self.cls(bits)


class Record(Layout):
    """A class with declared fields, which may have changed by the time a value is loaded."""

    def __init__(self, cls: Any, fields: Iterable[str]) -> None:
        super().__init__(cls)
        self.fields = dict.fromkeys(fields)
        self._annotations = annotations.of_class(cls)
        declared = [(name, self._annotations.get(name, (None,))[0]) for name in self.fields]
        # Module names and addresses differ between processes that run the same code.
        self.shape = crc32(re.sub(r"[\w<>]+\.|0x[0-9a-fA-F]+|[ '\"]|<class|<enum|>", "", repr(declared)).encode())

    def default(self, name: str, fields: State) -> Any:
        """The value of a field that was added since, or ``MISSING``."""
        raise NotImplementedError

    def brought_up_to_date(self, shape: int, saved: State) -> State:
        if shape == self.shape and saved.keys() <= self.fields.keys():
            return saved
        for name, value in saved.items():
            if name not in self.fields:
                raise self.changed(f"it no longer has the field {name!r}")
            if name in self._annotations and not annotations.fits(value, *self._annotations[name]):
                # `count: int = None` is common enough.
                if value is None and self.default(name, saved) is None:
                    continue
                raise self.changed(f"the saved {type(value).__name__} does not fit the type of its field {name!r}")
        fields: State = {}
        for name in self.fields:
            fields[name] = saved[name] if name in saved else self.default(name, fields)
            if fields[name] is dataclasses.MISSING:
                raise self.changed(f"its new field {name!r} has no default")
        return fields

    def sort_out(self, state: State, storable: Callable[[Any], bool]) -> tuple[State, State]:
        """Separate the fields from the other attributes."""
        if state.keys() == self.fields.keys():
            return state, {}
        fields, others = {}, {}
        for name, value in state.items():
            if name in self.fields:
                fields[name] = value
            elif name != "__orig_class__":  # Left by `Box[int](...)`, for type checkers.
                cached = isinstance(getattr(self.cls, name, None), functools.cached_property)
                if not cached or storable(value):
                    others[name] = value
        return fields, others

    def essence(self, value: Any) -> Iterable[Any]:
        return tuple(self.split(value, _never))[1:]


def _never(cached: object) -> bool:
    return False


class NamedTuple(Record):
    kind = "named tuple"

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, cls._fields)

    def split(self, value: Any, storable: Callable[[Any], bool]) -> Iterable[Any]:
        fields = dict(zip(self.fields, tuple.__iter__(value), strict=True))
        return self.shape, *self.sort_out(fields | getattr(value, "__dict__", {}), storable)

    def default(self, name: str, fields: State) -> Any:
        return self.cls._field_defaults.get(name, dataclasses.MISSING)

    def build(self, *parts: Any) -> Any:
        shape, saved, others = parts
        fields = self.brought_up_to_date(shape, saved)
        value = tuple.__new__(self.cls, [fields[name] for name in self.fields])
        if others:
            vars(value).update(others)
        return value


class Attributes(Record):
    """A dataclass, or a registered class whose whole state is its attributes."""

    kind = "object"

    def __init__(self, cls: Any) -> None:
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        self._declared = {field.name: field for field in declared}
        super().__init__(cls, self._declared)
        self._slots = _slots(cls)
        if not dataclasses.is_dataclass(cls):
            # With no declared fields, the constructor's parameters are the best sign of which attributes it expects.
            self.kind = "plain object"
            self.shape = crc32(repr([*inspect.signature(cls.__init__).parameters, *sorted(self._slots)]).encode())

    def split(self, value: Any, storable: Callable[[Any], bool]) -> Iterable[Any]:
        state = getattr(value, "__dict__", {})
        if self._slots:
            state = dict(state)
            for name, slot in self._slots.items():
                try:
                    state[name] = slot.__get__(value)
                except AttributeError:
                    continue
        return self.shape, *self.sort_out(state, storable)

    def default(self, name: str, fields: State) -> Any:
        field = self._declared[name]
        if not field.init and hasattr(self.cls, "__post_init__"):
            return dataclasses.MISSING  # It is probably computed there.
        if _is_pydantic_field(field.default):
            return _pydantic_default(field.default, fields)
        return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()

    def build(self, *parts: Any) -> Any:
        shape, saved, others = parts
        if self.kind == "plain object" and shape != self.shape:
            raise self.changed("its constructor's parameters or its slots are different")
        state = self.brought_up_to_date(shape, saved) | others
        value = object.__new__(self.cls)
        for name, slot in self._slots.items():
            if name in state:
                slot.__set__(value, state.pop(name))
        if state:
            vars(value).update(state)
        return value


class Model(Record):
    kind = "pydantic model"

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, cls.model_fields)

    def split(self, value: Any, storable: Callable[[Any], bool]) -> Iterable[Any]:
        fields, others = self.sort_out(vars(value), storable)
        return self.shape, fields, others, value.model_extra, value.__pydantic_private__, sorted(value.model_fields_set)

    def essence(self, value: Any) -> Iterable[Any]:
        # Whether a field was given or took its default does not make it another argument.
        return *self.sort_out(vars(value), _never), value.model_extra, value.__pydantic_private__

    def default(self, name: str, fields: State) -> Any:
        return _pydantic_default(self.cls.model_fields[name], fields)

    def build(self, *parts: Any) -> Any:
        shape, saved, others, extra, private, given = parts
        if not isinstance(given, list):
            raise TypeError("the given fields are not a list")
        if self.cls.model_config.get("extra") == "allow":
            extra = dict(extra or {})
            promoted = {name: extra.pop(name) for name in self.fields if name in extra and name not in saved}
            saved = saved | promoted
        elif extra:
            raise self.changed("it no longer allows extra fields")
        for name, attribute in self.cls.__private_attributes__.items():
            if name not in (private := private or {}):
                default = attribute.default_factory() if attribute.default_factory else attribute.get_default()
                if default is not sys.modules["pydantic_core"].PydanticUndefined:
                    private[name] = default
        value = object.__new__(self.cls)
        object.__setattr__(value, "__dict__", self.brought_up_to_date(shape, saved) | others)
        object.__setattr__(value, "__pydantic_fields_set__", set(given))
        if not self.cls.__pydantic_root_model__:
            object.__setattr__(value, "__pydantic_extra__", extra)
        if private is not None or not self.cls.__pydantic_root_model__:
            object.__setattr__(value, "__pydantic_private__", private)
        return value


def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def _is_pydantic_field(default: Any) -> bool:
    return isinstance(default, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ()))


def _pydantic_default(field: Any, fields: State) -> Any:
    if field.is_required():
        return dataclasses.MISSING
    return field.get_default(call_default_factory=True, validated_data=fields)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_field_defaults")


def _is_url(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("pydantic.networks"), "AnyUrl", ()))


def _is_all_attributes(cls: type) -> bool:
    """False for a class built on one written in C, such as list or Exception, whose state we cannot see."""
    return all(base.__module__ == "typing" or _is_python(base) for base in cls.__mro__[:-1])


def _is_python(cls: type) -> bool:
    heap, immutable = 1 << 9, 1 << 8
    return cls.__flags__ & (heap | immutable) == heap and not isinstance(vars(cls).get("__new__"), type(len))


def can_take_apart(cls: type) -> bool:
    return issubclass(cls, enum.Enum) or _is_named_tuple(cls) or _is_all_attributes(cls)


@functools.lru_cache(maxsize=4096)
def layout_of(cls: type) -> Layout | None:
    if converter := registered.get(cls):
        return Converted(cls, *converter)
    if issubclass(cls, enum.Enum):
        return Flags(cls) if issubclass(cls, enum.Flag) else Member(cls)
    if _is_named_tuple(cls):
        return NamedTuple(cls)
    if _is_url(cls):
        return Converted(cls, str, cls)
    if not _is_all_attributes(cls):
        return None
    if annotations.is_model(cls):
        return Model(cls) if all(name.startswith("__pydantic") for name in _slots(cls)) else None
    return Attributes(cls) if dataclasses.is_dataclass(cls) or cls in registered else None
