"""``register_type``."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from agentguard._base import checks
from agentguard._codec import instances, known
from agentguard._codec.forms import form_of, give_way

T = TypeVar("T")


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

    Args:
        cls: The class. Without the two functions, an instance is saved by its attributes.
        encode: Turns an instance into any value that can be saved.
        decode: Makes the instance again from that value.

    Returns:
        The class, or a decorator if none was given.
    """
    if (encode is None) != (decode is None):
        raise TypeError("encode and decode must be given together")
    if encode is not None:
        checks.function("encode", encode)
        checks.function("decode", decode)
    if cls is None:
        return functools.partial(register_type, encode=encode, decode=decode)
    if not isinstance(cls, type):
        raise TypeError(f"register_type needs a class, not an instance of {type(cls).__name__}")
    if encode is not None:
        give_way(cls)
    if form_of(cls) or cls in (type(None), bool, float, str, bytes, list):
        if encode is not None:
            raise ValueError(f"encode cannot be given for {cls.__name__}, which already has a stored form")
        return cls
    if encode is None and not instances.can_take_apart(cls):
        raise TypeError(f"{cls.__qualname__} keeps state outside its attributes, so it needs encode= and decode=")
    known.register(cls, known.Converter(encode, decode) if encode else None)
    instances.layout_of.cache_clear()
    return cls
