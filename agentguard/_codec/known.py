"""Which classes a stored name may stand for: those in a function's annotations, and registered ones."""

import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ForwardRef, NamedTuple

from agentguard._base.stored_names import stored_module
from agentguard._codec import annotations
from agentguard._codec.forms import form_of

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
    """The classes that values may be made of, besides the registered ones. Make one with ``of`` or ``of_types``.

    Args:
        function: A function whose annotations lead to classes.
        annotations: More types that lead to classes.
    """

    __slots__ = ("_annotations", "_found", "_function")

    def __init__(self, function: Callable[..., Any] | None = None, annotations: Iterable[object] = ()) -> None:
        self._function = function
        self._annotations = annotations
        self._found: dict[bool, dict[str, type]] = {}

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "KnownTypes":
        """Know the classes that a function's annotations lead to.

        Args:
            function: Its annotations are read when a class is first needed.
        """
        return cls(function)

    @classmethod
    def of_types(cls, *annotations: object) -> "KnownTypes":
        """Know the classes that some types lead to.

        Args:
            *annotations: Classes, unions, generics or anything else that can annotate a function.
        """
        return cls(None, annotations)

    def classes(self, *, subclasses: bool, afresh: bool = False) -> dict[str, type]:
        """The known classes by stored name. Of two with one name, the nearer counts, or else the newer.

        Args:
            subclasses: Whether to include the subclasses of those that are named.
            afresh: Whether to search again, for classes that were defined since the last search.
        """
        found = self._found.get(subclasses)
        if found is None or afresh:
            found = {}
            for cls in self._reachable(subclasses):
                found.setdefault(class_name(cls), cls)
            self._found[subclasses] = found
        return found

    def _reachable(self, subclasses: bool) -> Iterator[type]:
        waiting: deque[tuple[Any, annotations.Scope]] = deque((each, {}) for each in reversed([*self._annotations]))
        if self._function is not None:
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
                waiting.append((annotations.generic_parts(annotation), scope))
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


_registry = KnownTypes(None, registered)

ANY_CLASS = KnownTypes()
"""For saving a value that will be loaded with annotations that are not at hand."""


def register(cls: type, converter: Converter | None) -> None:
    global _registry
    registered.pop(cls, None)
    registered[cls] = converter
    _registry = KnownTypes(None, registered)


def is_found(cls: type, types: KnownTypes | None) -> bool:
    """Whether loading the class's stored name would give the class again."""
    if types is ANY_CLASS:
        return annotations.generic_parts(cls)[0] is None
    name = stored_name(cls)
    return find(name, types) is cls or find(name, types, afresh=True) is cls


def is_importable(cls: type) -> bool:
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls


def find(name: str, types: KnownTypes | None, *, afresh: bool = False) -> type | None:
    """Return the known class that a stored name stands for. Nothing is imported."""
    plain = name.removeprefix(_FROM_SCRIPT)
    sources = (_registry,) if types is None else (types, _registry)
    for subclasses in (False, True):
        for source in sources:
            if (cls := source.classes(subclasses=subclasses, afresh=afresh).get(plain)) is not None:
                return cls
    if not afresh:  # Classes may have been defined since the last search.
        return find(name, types, afresh=True)
    # A script has no one module name: it may be imported under another, or run from a copy.
    alike = [
        (classes, cls)
        for classes in (source.classes(subclasses=True) for source in sources)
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
