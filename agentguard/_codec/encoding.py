"""From a value to bytes."""

import functools
import sys
from collections.abc import Iterable
from gc import get_referents
from operator import length_hint
from typing import TYPE_CHECKING, Any

from msgpack import ExtType, Packer

from agentguard._base.errors import CheckpointError
from agentguard._codec import forms, known
from agentguard._codec.forms import Unsupported
from agentguard._codec.known import KnownTypes

if TYPE_CHECKING:
    from agentguard._codec.instances import Layout

MAX_DEPTH = 200
MAX_BYTES = 256 << 20

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN = SCALARS | {list, dict}
_WIDEST_LEVEL = 4_000_000
_WORTH_REMEMBERING = 1000


def encode(value: object, types: KnownTypes | None = None) -> bytes:
    """Return bytes that ``decode`` turns into an equal value of the same types, or raise ``CheckpointError``."""
    data = None
    if type(value) in SCALARS or _is_plain(value):
        try:
            data = Packer(strict_types=True).pack(value)
        except (OverflowError, UnicodeEncodeError, TypeError):  # A huge integer or a lone surrogate.
            data = None
    if data is None:
        data = forms.TAGGED + forms.VERSION + Lowering(types).pack(value)
    if len(data) > MAX_BYTES:
        raise Lowering(types).too_large()
    return data


def _is_plain(value: Any) -> bool:
    """Whether msgpack alone stores the value exactly, and within the limits.

    Even its strict mode takes a bytearray for bytes, and nothing bounds its output. Walking a whole level at a time
    keeps every loop in C. ``get_referents`` gives the items of lists, and the values and non-string keys of dicts.
    """
    level = [value]
    size = 0
    for _ in range(MAX_DEPTH):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return False
        below = sum(map(length_hint, level))
        size += below
        if kinds <= SCALARS:
            return size <= MAX_BYTES
        if size > MAX_BYTES or (below > _WIDEST_LEVEL and _count_items(level) > _WIDEST_LEVEL):
            return False
        level = get_referents(*level)
    return False


def _count_items(level: list[Any]) -> int:
    return sum(len(item) for item in level if type(item) not in SCALARS)


@functools.cache
def marker(tag: int) -> ExtType:
    return ExtType(tag, b"")


def _lower_integer(number: int) -> tuple[Any, ...]:
    return marker(forms.INTEGER), *forms.split_integer(number)


def pack(lowered: Any) -> bytes:
    data: bytes = Packer(default=_lower_integer, unicode_errors="surrogatepass").pack(lowered)
    return data


class Lowering:
    """Rewrites one value, by exact type, into what msgpack cannot get wrong."""

    verb = "save"

    def __init__(self, types: KnownTypes | None = None) -> None:
        self._types = types
        self._size = 0  # Never more than the bytes that the result will take.
        self._path: dict[int, None] = {}
        self._large: dict[tuple[int, int], tuple[Any, Any, int]] = {}
        self._names: dict[type, str] = {}

    def pack(self, value: Any) -> bytes:
        try:
            return pack(self.lower_all((value,))[0])
        except RecursionError:
            raise self._too_deep() from None

    def lower_all(self, items: Iterable[Any]) -> list[Any]:
        lowered = []
        size = 0
        for item in items:
            cls = type(item)
            if cls is str or cls is bytes:
                size += len(item)
            elif cls not in SCALARS:
                item = self._lower(item, cls)
            lowered.append(item)
        self._grow(size + len(lowered))
        return lowered

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_BYTES:
            raise self.too_large()

    def _lower(self, value: Any, cls: type) -> Any:
        path, identity, before = self._path, id(value), self._size
        if identity in path:
            raise CheckpointError(f"cannot {self.verb} a {cls.__name__} that contains itself: break the cycle")
        if len(path) >= MAX_DEPTH:
            raise self._too_deep()
        # A few lists that share each other can stand for terabytes. Counting a large part once refuses them quickly.
        if self._large and (seen := self._large.get((identity, len(path)))):
            self._grow(seen[2])
            return seen[1]
        path[identity] = None
        try:
            if cls is list:
                lowered = self.lower_list(value)
            elif cls is dict:
                lowered = self.lower_dict(value)
            elif form := forms.form_of(cls):
                lowered = self.tagged(form.tag, self.lower_all(form.split(value)))
            else:
                lowered = self._lower_other(value, cls)
        except Unsupported as reason:
            name = known.shown(known.class_name(cls)).removeprefix("builtins.")
            raise CheckpointError(f"cannot {self.verb} a value of type {name}: {reason}") from reason.__cause__
        finally:
            del path[identity]
        if self._size - before > _WORTH_REMEMBERING:
            self._large[identity, len(path)] = value, lowered, self._size - before
        return lowered

    def lower_list(self, value: list[Any]) -> Any:
        return self.lower_all(value)

    def lower_dict(self, value: dict[Any, Any]) -> Any:
        if SCALARS.issuperset(map(type, value)):
            self._grow(sum(map(length_hint, value)))
            return dict(zip(value, self.lower_all(value.values()), strict=True))
        return self.tagged(forms.DICT, self.lower_all(forms.flatten(value)))

    def tagged(self, tag: int, parts: list[Any]) -> Any:
        return marker(tag), *parts

    def _lower_other(self, value: Any, cls: type) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and cls.__module__ == "numpy" and (cls is numpy.ndarray or issubclass(cls, numpy.generic)):
            from agentguard._codec import arrays

            if value.nbytes > MAX_BYTES:
                raise self.too_large()
            parts = arrays.split(value, keep_layout=self.verb == "save")
            return self.tagged(forms.ARRAY if cls is numpy.ndarray else forms.NUMPY_SCALAR, self.lower_all(parts))
        layout = _instances().layout_of(cls)
        if layout is None:
            raise Unsupported(
                "use built-in types, a dataclass or a pydantic model, or call "
                f"register_type({cls.__name__}, encode=..., decode=...)"
            )
        return self.tagged(forms.INSTANCE, self.lower_all(self.instance_parts(value, layout)))

    def instance_parts(self, value: Any, layout: "Layout") -> Iterable[Any]:
        cls = type(value)
        if cls not in self._names:
            name = known.stored_name(cls)
            found = known.find(name, self._types)
            if found is not cls and (found := known.find(name, self._types, afresh=True)) is not cls:
                clash = "another class has the same name, so " if found is not None else ""
                raise Unsupported(
                    f"{clash}it would not be found again on loading; "
                    f"name it in the step's return annotation, or call register_type({cls.__name__})"
                )
            self._names[cls] = name
        return self._names[cls], layout.kind, *layout.split(value, self._can_lower)

    def _can_lower(self, value: Any) -> bool:
        size = self._size
        try:
            self.lower_all((value,))
        except CheckpointError:
            return False
        finally:
            self._size = size
        return True

    def too_large(self) -> CheckpointError:
        return CheckpointError(
            f"cannot {self.verb} a value larger than {MAX_BYTES >> 20} MiB: write it to a file and use its path"
        )

    def _too_deep(self) -> CheckpointError:
        return CheckpointError(f"cannot {self.verb} a value nested more than {MAX_DEPTH} levels deep: flatten it")


@functools.cache
def _instances() -> Any:
    from agentguard._codec import instances

    return instances
