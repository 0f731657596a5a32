"""Generic pydantic models, of which pydantic makes a class for each ``Box[int]`` that a program happens to meet.

The process that loads a value may not have met that class, so it is stored as ``Box`` and a description of ``int``.
A description is the name of a class or a type variable, or a list of the name of a generic type and the descriptions
of its arguments.
"""

import functools
import operator
import sys
import types
import typing
from typing import Any

from agentguard._codec import annotations, forms, known
from agentguard._codec.known import KnownTypes

_SIMPLE: dict[str, Any] = {cls.__name__: cls for cls in (type(None), bool, float, str, bytes, list, object)}
_SIMPLE |= {"Any": Any, "...": ..., "Literal": typing.Literal, "|": typing.Union}


class _Indescribable(Exception):
    pass


def origin_of(cls: type) -> type:
    """``Box`` for ``Box[int]``, and any other class itself."""
    return annotations.generic_parts(cls)[0] or cls


def describe_arguments(cls: type, known_types: KnownTypes | None) -> list[object] | None:
    """``None`` if they could not be found again, as with a class that is not known."""
    try:
        return [_describe(argument, known_types) for argument in annotations.generic_parts(cls)[1]]
    except _Indescribable:
        return None


def with_arguments(origin: Any, described: list[Any] | None, known_types: KnownTypes | None) -> Any:
    """Without its arguments, a value comes back as a plain ``Box``, which pydantic holds equal to a ``Box[int]``."""
    try:
        return origin if described is None else origin[tuple(_build(each, known_types) for each in described)]
    except _Indescribable:
        return origin


def _variable(name: str) -> object:
    """OpenAI's parsed replies are made with a type variable for an argument."""
    module, _, attribute = name.removeprefix("~").partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    return found if isinstance(found, typing.TypeVar) else None


def _describe(annotation: Any, known_types: KnownTypes | None) -> object:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and origin is None:
        origin, arguments = annotations.generic_parts(annotation)
    if origin is typing.Literal:
        if not all(type(value) in (str, int, bool) for value in arguments):
            raise _Indescribable
        return ["Literal", *arguments]
    if origin is not None:
        parts = typing.Union if origin is types.UnionType else origin, *arguments
        return [_describe(part, known_types) for part in parts]
    if isinstance(annotation, typing.TypeVar) and _variable(name := f"~{annotation.__module__}:{annotation.__name__}"):
        return name
    for name, simple in _SIMPLE.items():
        if (type(None) if annotation is None else annotation) is simple:
            return name
    if isinstance(annotation, type) and forms.form_of(annotation):
        return annotation.__name__
    if isinstance(annotation, type) and known.is_found(annotation, known_types):
        return known.stored_name(annotation)
    raise _Indescribable


def _build(description: Any, known_types: KnownTypes | None) -> Any:
    if isinstance(description, list):
        name, *rest = description
        arguments = tuple(rest if name == "Literal" else (_build(each, known_types) for each in rest))
        return functools.reduce(operator.or_, arguments) if name == "|" else _build(name, known_types)[arguments]
    if description in _SIMPLE:
        return _SIMPLE[description]
    if description.startswith("~") and (variable := _variable(description)):
        return variable
    form = forms.BY_NAME.get(description)
    cls = getattr(sys.modules.get(form.module), form.name, None) if form else known.find(description, known_types)
    if cls is None:
        raise _Indescribable
    return cls
