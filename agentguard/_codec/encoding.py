"""From a value to bytes."""

import io
import struct
import sys
from collections.abc import Collection, Iterable, Iterator
from gc import get_referents
from itertools import islice
from operator import length_hint
from typing import Any

from msgpack import ExtType, Packer

from agentguard._base.errors import CheckpointError
from agentguard._codec import forms, generics, instances, known, paths
from agentguard._codec.forms import Unsupported
from agentguard._codec.known import KnownTypes
from agentguard._codec.lowering import Lowering, NotSmall

MAX_DEPTH = 200
MAX_BYTES = 256 << 20
LARGE = 256 << 10
"""Up to this many bytes, a value is handled in one piece, and quickly enough for an event loop."""

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN = SCALARS | {list, dict}
_WORTH_REMEMBERING = 1000
_FEW = 24
_BATCH = 256
_SHALLOW = 32
_LONG_HEADER = struct.Struct(">BI")


def encode(value: object, types: KnownTypes | None = None) -> bytes:
    """Return bytes that ``decode`` turns into an equal value of the same types.

    Args:
        value: What to encode.
        types: The classes that it may be made of, besides the registered ones.

    Raises:
        CheckpointError: Part of the value cannot be stored exactly. The message says which part.
    """
    return _pack_plain(value, MAX_DEPTH) or Encoder(types).pack(value)


def encode_if_small(value: object, types: KnownTypes | None = None) -> bytes | None:
    """As ``encode``, but give up with ``None`` once the value proves to be large."""
    try:
        return _pack_plain(value, MAX_DEPTH) or Encoder(types, LARGE).pack(value)
    except _OverLimit:
        return None


class _OverLimit(Exception):
    pass


def _pack_plain(value: object, depth: int) -> bytes | None:
    """The bytes of a small value that msgpack alone stores exactly."""
    if length_hint(value) <= LARGE if type(value) in SCALARS else _is_plain(value, depth):
        try:
            data: bytes = Packer(strict_types=True, buf_size=4096).pack(value)
            return data
        except (OverflowError, UnicodeEncodeError, TypeError):  # A huge integer or a lone surrogate.
            pass
    return None


def _is_plain(value: object, depth: int) -> bool:
    """Even msgpack's strict mode takes a bytearray for bytes, and nothing bounds its output.

    Walking a whole level at a time keeps every loop in C. ``get_referents`` gives the items of lists, and the values
    and non-string keys of dicts.
    """
    level = [value]
    size = 0
    for _ in range(depth):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return False
        size += sum(map(length_hint, level))
        if size > LARGE or kinds <= SCALARS:
            return size <= LARGE
        level = get_referents(*level)
    return False


def long_bytes_header(size: int) -> bytes:
    """What msgpack puts before a large ``bytes``, for writing one without its copies."""
    return _LONG_HEADER.pack(0xC6, size)


def _lower_integer(number: int) -> tuple[ExtType, bytes]:
    return forms.marker(forms.INTEGER), *forms.split_integer(number)


def new_packer() -> Packer:
    return Packer(default=_lower_integer, unicode_errors="surrogatepass", buf_size=1024)


class Encoder:
    """Writes one value, by exact type, straight to its bytes, so that no second form of it is ever held."""

    verb = "save"
    prefix = forms.TAGGED + forms.VERSION
    keeps_layout = True
    lowering = Lowering

    def __init__(self, types: KnownTypes | None = None, limit: int = MAX_BYTES) -> None:
        self._types = types
        self._limit = self._room = limit
        self._out = io.BytesIO()
        self._packer = new_packer()
        self._path: dict[int, object] = {}
        self._written: dict[tuple[int, int], tuple[object, io.BytesIO, slice]] = {}
        self._names: dict[type, tuple[int, tuple[object, ...]]] = {}

    def pack(self, value: object) -> bytes:
        if (whole := self._pack_small([value])) is not None:
            return self.prefix + whole[1:]
        self._out.write(self.prefix)
        try:
            self.write_all((value,))
        except RecursionError:
            raise self._too_deep() from None
        return self._out.getvalue()

    def write_all(self, items: Iterable[Any]) -> None:
        write, pack = self._out.write, self._packer.pack
        for item in items:
            cls = type(item)
            if cls not in SCALARS:
                self._write(item, cls)
            elif (cls is str or cls is bytes) and len(item) > _WORTH_REMEMBERING:
                self._write_long(item)
            else:
                write(pack(item))
        self._require(0)

    def _require(self, size: int) -> None:
        if self._out.tell() + size > self._room:
            if self._limit < MAX_BYTES:
                raise _OverLimit
            raise CheckpointError(
                f"cannot {self.verb} a value larger than {MAX_BYTES >> 20} MiB: write it to a file and use its path"
            )

    def _write_long(self, text: str | bytes) -> None:
        self._require(len(text))
        if len(text) <= LARGE:
            self._out.write(self._packer.pack(text))
        elif isinstance(text, bytes):
            self._out.writelines((long_bytes_header(len(text)), text))
        else:
            data = text.encode(errors="surrogatepass")
            self._out.writelines((_LONG_HEADER.pack(0xDB, len(data)), data))

    def _write(self, value: Any, cls: type) -> None:
        path, identity, out = self._path, id(value), self._out
        if identity in path:
            raise self._refusal(f"a {cls.__name__} that contains itself", value, "break the cycle")
        if len(path) >= MAX_DEPTH:
            raise self._too_deep()
        # A few lists that share each other can stand for terabytes. Copying a part's bytes refuses them quickly.
        if self._written and (seen := self._written.get((identity, len(path)))):
            self._require(seen[2].stop - seen[2].start)
            out.write(seen[1].getbuffer()[seen[2]].tobytes())
            return
        start = out.tell()
        path[identity] = value
        try:
            if cls is list:
                inside = self.open_list(value)
            elif cls is dict:
                inside = self.open_dict(value)
            elif form := forms.form_of(cls):
                inside = self.open_tagged(form.tag, form.split(value))
            else:
                inside = self.open_tagged(*self._parts(value, cls))
            self.write_all(inside)
        except Unsupported as reason:
            name = known.shown(known.class_name(cls)).removeprefix("builtins.")
            del path[identity]
            raise self._refusal(f"a value of type {name}", value, str(reason)) from reason.__cause__
        finally:
            path.pop(identity, None)
        if out.tell() - start > _WORTH_REMEMBERING:
            self._written[identity, len(path)] = value, out, slice(start, out.tell())

    # Each of these writes a header and returns what is still to be written, which keeps the stack shallow.

    def open_list(self, value: list[Any]) -> Iterable[Any]:
        self._out.write(self._packer.pack_array_header(len(value)))
        return tuple(value) if len(value) < _FEW else self._in_batches(value, len(value))

    def open_dict(self, value: dict[Any, Any]) -> Iterable[Any]:
        if not SCALARS.issuperset(map(type, value)):
            return self.open_tagged(forms.DICT, forms.flatten(value))
        self._out.write(self._packer.pack_map_header(len(value)))
        return forms.flatten(value) if len(value) < _FEW else self._in_batches(forms.flatten(value), 2 * len(value))

    def open_tagged(self, tag: int, parts: Iterable[Any]) -> Iterable[Any]:
        items = tuple(parts)
        self._out.write(self._packer.pack_array_header(len(items) + 1) + self.pack_tag(tag))
        return items if len(items) < _FEW else self._in_batches(items, len(items))

    def pack_tag(self, tag: int) -> bytes:
        return b"\xc7\x00%c" % tag  # An empty extension.

    def _in_batches(self, items: Iterable[Any], count: int) -> Iterator[Any]:
        """Write the plain stretches whole, and yield the other items."""
        remaining = iter(items)
        while batch := list(islice(remaining, _BATCH)):
            count -= len(batch)
            if data := self.pack_batch(batch):
                self._out.write(data[1 if len(batch) < 16 else 3 :])  # Less the array's own header.
            else:
                yield from batch
            self._require(0)
        if count:
            raise Unsupported("it was changed meanwhile; return a copy that nothing else writes to")

    def pack_batch(self, batch: list[Any]) -> bytes | None:
        return _pack_plain(batch, MAX_DEPTH - len(self._path) + 1) or self._pack_small(batch)

    def _pack_small(self, items: list[Any]) -> bytes | None:
        """An array of the items, or None if they have to be written piece by piece."""
        depth = min(_SHALLOW, MAX_DEPTH - len(self._path))
        try:
            data: bytes = self._packer.pack(self.lowering(LARGE, self.instance_parts).each([*items], depth))
        except (NotSmall, Unsupported, RecursionError, TypeError):  # A TypeError is from keys that cannot be sorted.
            return None
        return data

    def pack_apart(self, groups: Iterable[Collection[Any]]) -> list[bytes]:
        """The bytes of each group of values, which are not written."""
        out, room = self._out, self._room
        pieces = []
        try:
            self._room -= out.tell()
            for group in groups:
                self._out = io.BytesIO()
                self.write_all(group)
                pieces.append(self._out.getvalue())
                self._room -= len(pieces[-1])
        finally:
            self._out, self._room = out, room
        return pieces

    def _parts(self, value: Any, cls: type) -> tuple[int, Iterable[Any]]:
        numpy = sys.modules.get("numpy")
        if numpy and cls.__module__ == "numpy" and (cls is numpy.ndarray or issubclass(cls, numpy.generic)):
            from agentguard._codec import arrays

            self._require(value.nbytes)
            tag = forms.ARRAY if cls is numpy.ndarray else forms.NUMPY_SCALAR
            return tag, arrays.split(value, keep_layout=self.keeps_layout)
        return self.instance_parts(value)

    def layout(self, cls: type) -> instances.Layout:
        layout = instances.layout_of(cls)
        if layout is None:
            raise Unsupported(
                "leave that part out, use built-in types, a dataclass or a pydantic model, or call "
                f"register_type({cls.__name__}, encode=..., decode=...)"
            )
        return layout

    def instance_parts(self, value: object) -> tuple[int, Iterable[Any]]:
        cls = type(value)
        layout = self.layout(cls)
        tag, name = self._names.get(cls) or self._names.setdefault(cls, self._name(cls))
        return tag, (*name, layout.kind, *layout.split(value, self._can_write))

    def _name(self, cls: type) -> tuple[int, tuple[object, ...]]:
        if known.is_found(cls, self._types):
            return forms.INSTANCE, (known.stored_name(cls),)
        origin = generics.origin_of(cls)
        if known.is_found(origin, self._types):
            return forms.GENERIC, (generics.describe_arguments(cls, self._types), known.stored_name(origin))
        clash = "another class has the same name, so " if known.find(known.stored_name(origin), self._types) else ""
        raise Unsupported(
            f"{clash}it would not be found again on loading; "
            f"name it in the step's return annotation, or call register_type({origin.__name__})"
        )

    def _can_write(self, value: object) -> bool:
        try:
            self.pack_apart([(value,)])
        except CheckpointError:
            return False
        return True

    def _refusal(self, what: str, value: object, remedy: str) -> CheckpointError:
        where = paths.describe([*self._path.values(), value])
        return CheckpointError(f"cannot {self.verb} {what}{' at ' if where else ''}{where}: {remedy}")

    def _too_deep(self) -> CheckpointError:
        where = paths.describe(list(self._path.values())[:5])
        return CheckpointError(
            f"cannot {self.verb} a value nested more than {MAX_DEPTH} levels deep{' below ' if where else ''}{where}: "
            "flatten it"
        )
