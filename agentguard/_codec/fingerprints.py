"""A digest that is the same for the same value in any process. Saved runs depend on it, so it never changes."""

from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import Any

from agentguard._codec import forms, generics, known
from agentguard._codec.encoding import SCALARS, Encoder
from agentguard._codec.lowering import Lowering, NotSmall

_LIST, _CLASS = -1, -2
_UNORDERED = (forms.SET, forms.FROZENSET)
_STRINGS = frozenset({str})
_EMPTY = blake2b(digest_size=16)


def fingerprint(value: object, *, substitute: Callable[[Any], object] | None = None) -> bytes:
    """Return 16 bytes that depend on the value and its types, and not on the order of its dicts and sets.

    Args:
        value: Anything that ``encode`` takes, or a class. Its classes need not be known.
        substitute: Given each instance of a class inside the value, it returns the instance that counts in its place.

    Raises:
        CheckpointError: Part of the value has no stored form. The message says which part.
    """
    digest = _EMPTY.copy()
    digest.update(_Canonical(substitute).pack(value))
    return digest.digest()


class _CanonicalLowering(Lowering):
    sorts_names = True

    def lower_list(self, items: list[Any], depth: int) -> Any:
        return _LIST, self.each(items.copy(), depth)

    def lower_tagged(self, tag: int, parts: Iterable[Any], depth: int) -> Any:
        if tag in _UNORDERED:
            raise NotSmall
        return [tag, *self.each([*parts], depth)]


class _Canonical(Encoder):
    """Nothing reads this form back, so a tag is a bare number and a list has a tag too."""

    verb = "fingerprint"
    prefix = b""
    keeps_layout = False
    lowering = _CanonicalLowering

    def __init__(self, substitute: Callable[[Any], object] | None) -> None:
        super().__init__()
        self._substitute = substitute

    def open_list(self, value: list[Any]) -> Iterable[Any]:
        self._out.write(b"\x92\xff")  # A pair of -1 and the items.
        return super().open_list(value)

    def open_dict(self, value: dict[Any, Any]) -> Iterable[Any]:
        if _STRINGS.issuperset(map(type, value)):
            return super().open_dict({name: value[name] for name in sorted(value)})
        return super().open_tagged(forms.DICT, sorted(b"\x92" + pair for pair in self.pack_apart(value.items())))

    def open_tagged(self, tag: int, parts: Iterable[Any]) -> Iterable[Any]:
        return super().open_tagged(tag, sorted(self.pack_apart(zip(parts))) if tag in _UNORDERED else parts)

    def pack_tag(self, tag: int) -> bytes:
        return tag.to_bytes(signed=True)

    def pack_batch(self, batch: list[Any]) -> bytes | None:
        return super().pack_batch(batch) if SCALARS.issuperset(map(type, batch)) else self._pack_small(batch)

    def instance_parts(self, value: object) -> tuple[int, Iterable[Any]]:
        # The name of a class made in a function, by create_model() say, does not tell it from the next one made there.
        if isinstance(value, type) and known.is_importable(generics.origin_of(value)):
            return _CLASS, (known.class_name(value),)
        if self._substitute is not None:
            value = self._substitute(value)
        cls = type(value)
        tag, name = self._names.get(cls) or self._names.setdefault(cls, (forms.INSTANCE, (known.class_name(cls),)))
        return tag, (*name, *self.layout(cls).essence(value))
