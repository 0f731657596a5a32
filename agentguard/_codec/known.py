"""Which classes a stored name may stand for: those in a function's annotations, and registered ones."""

import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ForwardRef, NamedTuple, TypeVar, overload

from agentguard._base import checks
from agentguard._base.stored_names import stored_module
from agentguard._codec.forms import form_of

T = TypeVar("T")

_MAIN = ("__main__", "__mp_main__")
_FROM_SCRIPT = "*"
# Everything descends from something in these, so naming one of their classes says nothing about its subclasses.
_TOO_GENERAL = ("builtins", "abc", "collections", "collections.abc", "types", "typing", "typing_extensions")


class Converter(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


registered: dict[type, Converter | None] = {}


@functools.cache
def _script_module(main: str) -> str:
    """The name that the running script has when it is imported."""
    script = sys.modules.get(main)
    if spec := getattr(script, "__spec__", None):
        return str(spec.name)
    file: str | None = getattr(script, "__file__", None)
    if not file:
        return "__main__"
    folder, name = os.path.split(os.path.splitext(os.path.abspath(file))[0])
    while os.path.exists(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name


def class_name(cls: type) -> str:
    module = _script_module(cls.__module__) if cls.__module__ in _MAIN else cls.__module__
    return f"{stored_module(module, cls.__qualname__)}:{cls.__qualname__}"


def stored_name(cls: type) -> str:
    return _FROM_SCRIPT + class_name(cls) if cls.__module__ in _MAIN else class_name(cls)


def shown(name: str) -> str:
    return name.removeprefix(_FROM_SCRIPT).replace(":", ".")


class KnownTypes:
    """The classes that one function's values may be made of, besides the registered ones."""

    __slots__ = ("_found", "_function")

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function
        self._found: dict[bool, dict[str, type]] = {}

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "KnownTypes":
        """Know the classes that ``function``'s annotations lead to. They are read when one is first needed."""
        return cls(function)

    def _classes(self, *, subclasses: bool, afresh: bool = False) -> dict[str, type]:
        """The known classes by name. Of two with one name, the nearer counts, or else the newer."""
        found = self._found.get(subclasses)
        if found is None or afresh:
            found = {}
            for cls in self._reachable(subclasses):
                found.setdefault(class_name(cls), cls)
            self._found[subclasses] = found
        return found

    def _reachable(self, subclasses: bool) -> Iterator[type]:
        from agentguard._codec import annotations

        waiting: deque[tuple[Any, annotations.Scope]] = deque()
        if self._function is None:
            waiting += ((cls, {}) for cls in reversed(list(registered)))
        else:
            waiting += annotations.of_function(self._function)
        seen: dict[object, object] = {}
        while waiting:
            annotation, scope = item = waiting.popleft()
            text = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else annotation
            key = (text, id(scope)) if isinstance(text, str) else id(annotation)
            if key in seen:
                continue
            seen[key] = item  # Keeps it alive, so that its id is not given to another.
            if not isinstance(annotation, type):
                waiting += annotations.inside(annotation, scope)
            elif annotation.__module__ not in _TOO_GENERAL or annotation in registered or _is_made(annotation):
                yield annotation
                waiting += annotations.of_class(annotation, scope).values()
                if subclasses and not form_of(annotation):
                    waiting += ((child, scope) for child in self._lasting_subclasses(annotation))

    def _lasting_subclasses(self, base: type) -> Iterator[type]:
        """Leave out those that a running step may have made: a process that replays the step would not have them."""
        child: type
        for child in reversed(type.__subclasses__(base)):
            maker = _maker(child)
            if child.__name__.endswith("]"):  # pydantic makes a class of Box[int] when it first meets it.
                yield from self._lasting_subclasses(child)
            elif maker == _maker(base) or getattr(self._function, "__qualname__", "").startswith(maker):
                yield child


_registry = KnownTypes()


def find(name: str, types: KnownTypes | None, *, afresh: bool = False) -> type | None:
    """Return the known class that a stored name stands for. Nothing is imported."""
    plain = name.removeprefix(_FROM_SCRIPT)
    sources = (_registry,) if types is None else (types, _registry)
    for subclasses in (False, True):
        for source in sources:
            if (cls := source._classes(subclasses=subclasses, afresh=afresh).get(plain)) is not None:
                return cls
    if not afresh:  # Classes may have been defined since the last search.
        return find(name, types, afresh=True)
    # A script has no one module name: it may be imported under another, or run from a copy.
    alike = [
        (classes, cls)
        for classes in (source._classes(subclasses=True) for source in sources)
        for cls in classes.values()
        if cls.__qualname__ == name.partition(":")[2] and (name != plain or cls.__module__ in _MAIN)
    ]
    if len({cls for _, cls in alike}) != 1:
        return None
    classes, cls = alike[0]
    classes[plain] = cls
    return cls


def _maker(cls: type) -> str:
    """The start of a local class's name, which says what function made it."""
    function, separator, _ = cls.__qualname__.rpartition("<locals>.")
    return function + separator


def _is_made(cls: type) -> bool:
    """``make_dataclass`` and ``types.new_class`` give their classes the name of a standard module."""
    return cls.__module__ in ("types", "abc") and getattr(sys.modules[cls.__module__], cls.__name__, None) is not cls


@overload
def register_type(
    cls: type[T], /, *, encode: Callable[[T], Any] | None = None, decode: Callable[[Any], T] | None = None
) -> type[T]: ...
@overload
def register_type(
    *, encode: Callable[[Any], Any] | None = None, decode: Callable[[Any], Any] | None = None
) -> Callable[[type[T]], type[T]]: ...
def register_type(cls: Any = None, /, *, encode: Any = None, decode: Any = None) -> Any:
    """Let values of a class be saved by any step, whatever its annotations say. Also works as a decorator.

    Without functions, an instance is saved by its attributes. Otherwise ``encode(instance)`` gives any value that can
    be saved, and ``decode(value)`` makes the instance again.
    """
    from agentguard._codec import instances

    if (encode is None) != (decode is None):
        raise TypeError("encode and decode must be given together")
    if encode is not None:
        checks.function("encode", encode)
        checks.function("decode", decode)
    if cls is None:
        return functools.partial(register_type, encode=encode, decode=decode)
    if not isinstance(cls, type):
        raise TypeError(f"register_type needs a class, not an instance of {type(cls).__name__}")
    if form_of(cls) or cls in (type(None), bool, float, str, bytes, list):
        if encode is not None:
            raise ValueError(f"encode cannot be given for {cls.__name__}, which already has a stored form")
        return cls
    if encode is None and not instances.can_take_apart(cls):
        raise TypeError(f"{cls.__qualname__} keeps state outside its attributes, so it needs encode= and decode=")
    registered.pop(cls, None)
    registered[cls] = Converter(encode, decode) if encode else None
    _registry._found = {}
    instances.layout_of.cache_clear()
    return cls
