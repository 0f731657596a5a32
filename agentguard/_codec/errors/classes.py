"""Finds the classes of a saved error among those that are loaded. Nothing is imported."""

import gc
import sys
import weakref
from typing import TypeVar

from agentguard._codec.known import class_name

T = TypeVar("T")

_MOST_NAMESAKES = 32
_woken_clients: weakref.WeakSet[type] = weakref.WeakSet()


def lineage_of(kind: type) -> tuple[str, ...]:
    """The names of an error's class, and then of that class's bases."""
    return tuple(class_name(base) for base in kind.__mro__ if issubclass(base, Exception))


def loaded_classes(lineage: tuple[str, ...]) -> list[type[Exception]]:
    """In the same order. A name gives all the classes that have it, since an ``except`` clause may mean any of them."""
    return list(dict.fromkeys(kind for name in lineage for kind in _named(name, lineage)))


def stand_in(name: str, bases: tuple[type[Exception], ...], text: str, shown: str) -> type[Exception]:
    """A class with a saved name, whose instances have a saved ``str`` and ``repr``."""
    module, _, qualname = name.partition(":")
    body = {"__str__": lambda self: text, "__repr__": lambda self: shown}
    return type(qualname.rpartition(".")[2], bases, {**body, "__module__": module, "__qualname__": qualname})


def _named(name: str, lineage: tuple[str, ...]) -> list[type[Exception]]:
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get("agentguard" if module.startswith("agentguard.") else module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # Asking for the attribute itself could import something.
    if isinstance(found, type) and issubclass(found, Exception):
        return [found]
    if module == "botocore.errorfactory":
        _wake_aws_clients()
    alike = [
        kind for kind in _with_subclasses(Exception) if kind.__qualname__ == qualname and not _borrows_its_name(kind)
    ]
    if exact := [kind for kind in reversed(alike) if class_name(kind) == name]:
        return exact[:_MOST_NAMESAKES]
    # It may have changed module. One with other bases has not: it is another library's.
    moved = [kind for kind in alike if _without_modules(lineage_of(kind)) <= _without_modules(lineage)]
    return moved if len(moved) == 1 and moved[0].__module__ != "builtins" else []


def _without_modules(lineage: tuple[str, ...]) -> set[str]:
    return {name.partition(":")[2] for name in lineage}


def _with_subclasses(base: type[T]) -> list[type[T]]:
    kinds = [base]
    seen = set(kinds)
    for kind in kinds:
        children = [child for child in type.__subclasses__(kind) if child not in seen]
        seen.update(children)
        kinds += children
    return kinds


def _borrows_its_name(kind: type) -> bool:
    """From a saved error, or from its own base, as the classes that we make for an SDK do."""
    return getattr(vars(kind).get("__str__"), "__module__", None) == __name__ or any(
        (base.__module__, base.__qualname__) == (kind.__module__, kind.__qualname__) for base in kind.__bases__
    )


def _wake_aws_clients() -> None:
    """boto3 makes ``client.exceptions.NoSuchKey`` on first use, which in a replay is the ``except`` clause: too late.

    Each client has a class of its own, and only the collector knows a class's instances.
    """
    if (module := sys.modules.get("botocore.client")) is None:
        return
    if new := set(_with_subclasses(module.BaseClient)).difference(_woken_clients):
        for client in gc.get_objects():
            if type(client) in new:
                getattr(client, "exceptions", None)
        _woken_clients.update(new)
