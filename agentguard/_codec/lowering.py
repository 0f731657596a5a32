"""A small value as plain lists and dicts, which msgpack then writes in one call.

The bytes are those that ``Encoder`` writes piece by piece, in half of the time. Whatever is large, deep or wrong
is left to it, so it alone holds the limits and says why a value is refused.
"""

from collections.abc import Callable, Iterable
from typing import Any

from agentguard._codec import forms, instances

_FIXED_SIZE = frozenset({type(None), bool, int, float})
_BYTES_PER_ITEM = 8


class NotSmall(Exception):
    pass


class Lowering:
    sorts_names = False

    def __init__(self, room: int, instance_parts: Callable[[Any], tuple[int, Iterable[Any]]]) -> None:
        self._room = room
        self._instance_parts = instance_parts
        self._records: set[type] = set()

    def lower(self, value: Any, depth: int) -> Any:
        """For any value but a scalar."""
        cls: type = type(value)
        if depth <= 0:
            raise NotSmall
        if cls is dict:
            return self.lower_dict(value, depth - 1)
        if cls is list:
            return self.lower_list(value, depth - 1)
        if cls not in self._records:
            if form := forms.form_of(cls):
                return self.lower_tagged(form.tag, form.split(value), depth - 1)
            # A registered converter may be costly, and would run twice if the value proved to be large.
            if not isinstance(instances.layout_of(cls), (instances.Record, instances.Member)):
                raise NotSmall
            self._records.add(cls)
        tag, parts = self._instance_parts(value)
        return self.lower_tagged(tag, parts, depth - 1)

    def lower_dict(self, value: dict[Any, Any], depth: int) -> Any:
        if len(value) > self._room // _BYTES_PER_ITEM:
            raise NotSmall
        lowered, size = {}, 0
        for name in sorted(value) if self.sorts_names and len(value) > 1 else value:
            item = value[name]
            if type(name) is not str:
                raise NotSmall
            size += _BYTES_PER_ITEM + len(name)
            if (cls := type(item)) is str or cls is bytes:
                size += len(item)
            elif cls not in _FIXED_SIZE:
                item = self.lower(item, depth)
            lowered[name] = item
        self._room -= size
        if self._room < 0:
            raise NotSmall
        return lowered

    def lower_list(self, items: list[Any], depth: int) -> Any:
        return self.each(items.copy(), depth)

    def lower_tagged(self, tag: int, parts: Iterable[Any], depth: int) -> Any:
        return [forms.marker(tag), *self.each([*parts], depth)]

    def each(self, items: list[Any], depth: int) -> list[Any]:
        """Lower them in place."""
        size = _BYTES_PER_ITEM * len(items)
        if size > self._room:
            raise NotSmall
        for position, item in enumerate(items):
            if (cls := type(item)) is str or cls is bytes:
                size += len(item)
            elif cls not in _FIXED_SIZE:
                items[position] = self.lower(item, depth)
        self._room -= size
        if self._room < 0:
            raise NotSmall
        return items
