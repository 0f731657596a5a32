"""A digest that is the same for the same value in any process. Saved runs depend on it, so it never changes."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from agentguard._codec import forms, known
from agentguard._codec.encoding import MAX_BYTES, SCALARS, Lowering, pack

if TYPE_CHECKING:
    from agentguard._codec.instances import Layout

_STRINGS = frozenset({str})
_EMPTY = blake2b(digest_size=16)


def fingerprint(value: object) -> bytes:
    """Return 16 bytes that depend on the value and its types, and not on the order of its dicts and sets."""
    flat = _flat(value) if type(value) is dict else None
    digest = _EMPTY.copy()
    digest.update(_Canonical().pack(value) if flat is None else pack(flat))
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
    return flat if size < MAX_BYTES else None


class _Canonical(Lowering):
    """Nothing reads this form back, so a tag is a bare number and a list has a tag too."""

    verb = "fingerprint"

    def lower_list(self, value: list[Any]) -> Any:
        return -1, self.lower_all(value)

    def lower_dict(self, value: dict[Any, Any]) -> Any:
        if _STRINGS.issuperset(map(type, value)):
            names = self.lower_all(sorted(value))
            return dict(zip(names, self.lower_all(map(value.__getitem__, names)), strict=True))
        pairs = zip(self.lower_all(value), self.lower_all(value.values()), strict=True)
        return forms.DICT, *sorted(map(pack, pairs))

    def tagged(self, tag: int, parts: list[Any]) -> Any:
        return tag, *(sorted(map(pack, parts)) if tag in (forms.SET, forms.FROZENSET) else parts)

    def instance_parts(self, value: Any, layout: "Layout") -> Iterable[Any]:
        return known.class_name(type(value)), *layout.essence(value)
