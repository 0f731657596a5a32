"""Reading annotations. Only those in the running program's own code are evaluated, never stored text."""

import builtins
import collections
import inspect
import re
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

Scope = Mapping[str, Any]


class _Names(dict[str, Any]):
    """Gives a stand-in for a name imported under TYPE_CHECKING, so that the rest of its annotation still counts."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return self._scope[name] if name in self._scope else getattr(builtins, name, _Unknown)


class _UnknownType(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, arguments: Any) -> Any:
        return types.GenericAlias(cls, arguments)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls

    def __instancecheck__(cls, value: object) -> bool:
        return True


class _Unknown(metaclass=_UnknownType):
    pass


def resolve(annotation: Any, scope: Scope) -> Any:
    """Evaluate a string annotation, or give ``Any`` if that fails."""
    for _ in range(4):  # Quotes under `from __future__ import annotations` make a string of a string.
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if not isinstance(annotation, str):
            return annotation
        try:
            annotation = eval(annotation, {}, _Names(scope))
        except Exception:
            break
    return Any


def written_on(owner: Any) -> dict[str, Any]:
    """The annotations of a function or of one class, as written."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)


def of_function(function: Any) -> Iterator[tuple[Any, Scope]]:
    function = inspect.unwrap(function)
    if inspect.ismethod(function):
        yield from of_function(function.__func__)
    elif inspect.isfunction(function):
        owner = _owner(function)
        scope = collections.ChainMap(_captured(function), _nested(owner) if owner else {}, function.__globals__)
        for annotation in written_on(function).values():
            yield annotation, scope
            if owner and re.search(r"\bSelf\b", str(annotation)):
                yield owner, scope
    elif hasattr(function, "func"):  # functools.partial
        yield from of_function(function.func)
    elif isinstance(function, type):
        yield function, {}
    elif callable(function) and inspect.isfunction(type(function).__call__):
        yield from of_function(type(function).__call__)


def _owner(function: types.FunctionType) -> type | None:
    """The class in whose body a method was written."""
    owner, names = None, function.__globals__
    for name in function.__qualname__.split(".")[:-1]:
        owner = names.get(name)
        if not isinstance(owner, type):
            return None
        names = dict(vars(owner))
    return owner


def _captured(function: types.FunctionType) -> dict[str, Any]:
    """A string annotation can name a local class only through the variables that the function captured."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            captured[name] = cell.cell_contents
        except ValueError:
            continue
    return captured


def of_class(cls: type, around: Scope = types.MappingProxyType({})) -> dict[str, tuple[Any, Scope]]:
    """The annotation of each attribute, inherited ones included."""
    found: dict[str, tuple[Any, Scope]] = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] not in ("builtins", "typing", "enum", "pydantic"):
            scope = _scope_of(base, around)
            found |= {name: (annotation, scope) for name, annotation in written_on(base).items()}
    if is_model(cls):  # pydantic has already resolved local names and type parameters.
        fields = cls.model_fields  # type: ignore[attr-defined]
        scope = _scope_of(cls, around)
        found |= {name: (field.annotation, scope) for name, field in fields.items()}
    return found


def _nested(cls: type) -> dict[str, Any]:
    return {cls.__name__: cls} | {name: value for name, value in vars(cls).items() if isinstance(value, type)}


def _scope_of(cls: type, around: Scope) -> Scope:
    # The neighbours of a local class are in no module, but the function that led here may have captured them.
    local = dict(around) if "<locals>" in cls.__qualname__ else {}
    return collections.ChainMap(_nested(cls), local, _module_scope(cls.__module__))


def _module_scope(name: str | None) -> dict[str, Any]:
    return getattr(sys.modules.get(name or ""), "__dict__", {})


def is_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, getattr(pydantic, "BaseModel", ()))


def generic_parts(cls: type) -> tuple[type | None, tuple[Any, ...]]:
    """``Box`` and ``(int,)`` for the class that pydantic makes of ``Box[int]``."""
    metadata = vars(cls).get("__pydantic_generic_metadata__") or {}
    return metadata.get("origin"), metadata.get("args", ())


def inside(annotation: Any, scope: Scope) -> Iterator[tuple[Any, Scope]]:
    """The annotations that one is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, str | typing.ForwardRef):
        module = getattr(annotation, "__forward_module__", None)
        yield resolve(annotation, _module_scope(module) or scope), scope
    elif origin is typing.Literal:
        yield from ((type(value), scope) for value in arguments)
    elif origin is typing.Annotated:
        yield arguments[0], scope
    elif origin is not None:
        yield from ((part, scope) for part in (origin, *arguments))
    elif isinstance(annotation, list | tuple):
        yield from ((part, scope) for part in annotation)
    elif isinstance(annotation, typing.TypeVar):
        yield (annotation.__bound__, *annotation.__constraints__), _module_scope(annotation.__module__)
    elif isinstance(annotation, typing.NewType):
        yield annotation.__supertype__, scope
    elif type(annotation).__name__ == "TypeAliasType":
        try:
            yield annotation.__value__, _module_scope(annotation.__module__)
        except NameError:
            return
    elif type(annotation).__name__ == "InitVar":
        yield annotation.type, scope


def fits(value: Any, annotation: Any, scope: Scope) -> bool:
    """False only if the value is plainly not what the annotation describes."""
    annotation = resolve(annotation, scope)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, option, scope) for option in arguments)
    if origin in (typing.Annotated, typing.Final):
        return fits(value, arguments[0], scope)
    if origin is typing.Literal:
        return value in arguments
    cls = type(None) if annotation is None else origin or annotation
    try:
        if not isinstance(value, {float: (int, float), complex: (int, float, complex)}.get(cls, cls)):
            return False
    except TypeError:  # Any, a TypedDict, a protocol: not something that isinstance can judge.
        return True
    if isinstance(value, dict) and len(arguments) == 2:
        return all(fits(key, arguments[0], scope) and fits(item, arguments[1], scope) for key, item in value.items())
    if not arguments or not isinstance(value, list | tuple | set | frozenset | collections.deque):
        return True
    if origin is tuple and arguments[-1] is not ...:
        return len(value) == len(arguments) and all(map(fits, value, arguments, [scope] * len(value)))
    return all(fits(item, arguments[0], scope) for item in value)
