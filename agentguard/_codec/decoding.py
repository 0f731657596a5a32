"""From bytes to a value, in one pass: unpacking again inside a hook can overflow the interpreter's stack."""

import functools
from collections.abc import Callable
from typing import Any

from msgpack import unpackb

from agentguard._base.errors import CheckpointError, CorruptData
from agentguard._codec import forms, generics, instances, known
from agentguard._codec.known import KnownTypes


def decode(data: bytes, types: KnownTypes | None = None) -> Any:
    """Return the value that ``encode`` was given.

    Args:
        data: What ``encode`` returned. Damage that leaves another valid value is caught only by ``unseal``.
        types: The classes that the value may be made of, besides the registered ones.

    Raises:
        CorruptData: The bytes make no sense.
        CheckpointError: A class is unknown, or has changed too much.
    """
    try:
        if data[:1] != forms.TAGGED:
            return unpackb(data, strict_map_key=False, max_ext_len=0, ext_hook=_refuse_extension)
        if data[1:2] != forms.VERSION:
            raise CorruptData("a stored value is damaged, or was written by a later version")
        return _Raising(types).unpack(memoryview(data)[2:])
    except CheckpointError:
        raise
    except Exception as error:
        raise CorruptData(f"a stored value is damaged ({type(error).__name__})") from error


def _refuse_extension(tag: int, data: bytes) -> None:
    raise ValueError("a tag in a plain value")


class _Tag(int):
    __slots__ = ()


class _Raising:
    def __init__(self, types: KnownTypes | None) -> None:
        self._types = types
        self._unused_tags = 0
        self._builders: dict[tuple[str, str, str | None], Callable[..., Any]] = {}

    def unpack(self, data: memoryview) -> Any:
        value = unpackb(
            data,
            strict_map_key=False,
            max_ext_len=0,
            unicode_errors="surrogatepass",
            ext_hook=self._tag,
            list_hook=self._array,
        )
        if self._unused_tags:
            raise ValueError("a tag that starts no array")
        return value

    def _tag(self, tag: int, data: bytes) -> _Tag:
        self._unused_tags += 1
        return _Tag(tag)

    def _array(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not _Tag:
            return items
        self._unused_tags -= 1
        tag, *parts = items
        if tag == forms.INSTANCE:
            return self._instance(None, *parts)
        return self._instance(*parts) if tag == forms.GENERIC else _builder(tag)(*parts)

    def _instance(self, arguments: list[object] | None, name: str, kind: str, *parts: Any) -> Any:
        key = name, kind, repr(arguments) if arguments else None
        build = self._builders.get(key)
        if build is None:
            cls = known.find(name, self._types)
            layout = None if cls is None else instances.layout_of(generics.with_arguments(cls, arguments, self._types))
            if layout is None:
                raise CheckpointError(
                    f"a saved value is of the class {known.shown(name)}, which is not known here: "
                    "name it in the step's return annotation, or pass it to register_type()"
                )
            if layout.kind != kind:
                raise layout.changed(f"it was of the kind {kind!r} and is now of the kind {layout.kind!r}")
            build = self._builders[key] = layout.build
        return build(*parts)


@functools.cache
def _builder(tag: int) -> Callable[..., Any]:
    if tag not in (forms.ARRAY, forms.NUMPY_SCALAR):
        return forms.builder(tag)
    from agentguard._codec import arrays

    return arrays.build if tag == forms.ARRAY else lambda *parts: arrays.build(*parts)[()]
