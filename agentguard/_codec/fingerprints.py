"""A digest that is the same for the same value in any process. Saved runs depend on it, so it never changes."""

from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import Any

from agentguard._codec import forms, generics, known
from agentguard._codec.encoding import LARGE, SCALARS, Encoder, new_packer

_CLASS = -2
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
    flat = _flat(value) if type(value) is dict else None
    digest = _EMPTY.copy()
    digest.update(_Canonical(substitute).pack(value) if flat is None else new_packer().pack(flat))
    return digest.digest()


def _flat(arguments: dict[Any, Any]) -> dict[str, Any] | None:
    """What ``_Canonical`` makes of a step's usual arguments, names with scalars and paths, in a third of the time."""
    flat = {}
    size = 0
    for name in arguments:
        if type(name) is not str:
            return None
    for name in sorted(arguments):
        value = arguments[name]
        cls = type(value)
        if cls is str or cls is bytes:
            size += len(value)
        elif cls not in SCALARS:
            form = forms.form_of(cls)
            if form is None or form.module != "pathlib":
                return None
            value = form.tag, str(value)
        flat[name] = value
    return flat if size < LARGE else None


class _Canonical(Encoder):
    """Nothing reads this form back, so a tag is a bare number and a list has a tag too."""

    verb = "fingerprint"
    prefix = b""
    keeps_layout = False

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
        unordered = tag in (forms.SET, forms.FROZENSET)
        return super().open_tagged(tag, sorted(self.pack_apart(zip(parts))) if unordered else parts)

    def pack_tag(self, tag: int) -> bytes:
        return tag.to_bytes(signed=True)

    def pack_batch(self, batch: list[Any]) -> bytes | None:
        return super().pack_batch(batch) if SCALARS.issuperset(map(type, batch)) else None

    def instance_parts(self, value: object) -> tuple[int, Iterable[Any]]:
        # The name of a class made in a function, by create_model() say, does not tell it from the next one made there.
        if isinstance(value, type) and known.is_importable(generics.origin_of(value)):
            return _CLASS, (known.class_name(value),)
        if self._substitute is not None:
            value = self._substitute(value)
        return forms.INSTANCE, (known.class_name(type(value)), *self.layout(type(value)).essence(value))
