"""How a reply or a tool result is kept in a run's journal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agentguard._base.errors import CheckpointError, CorruptData
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.known import KnownTypes

_MARK = "agentguard.agents"
_VERSION = 1


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True, slots=True)
class Form:
    """``save`` turns a value into one that a run can store, and ``load`` turns that back. Used only inside a run.

    What is saved may hold the classes in ``types``; by default, those that the called function's annotations name.
    """

    save: Callable[[Any], Any] = _same
    load: Callable[[Any], Any] = _same
    types: Sequence[object] = ()


AS_IT_IS = Form()


class Keeper:
    """Carries one call's value through its step: as it is if it was made just now, else through its saved form."""

    def __init__(self, form: Form, function: Callable[..., Any] | None, what: str, saving: bool) -> None:
        self._form = form
        self._function = function
        self._what = what
        self._saving = saving
        self._made: list[tuple[Any, object]] = []

    def _types(self) -> KnownTypes:
        def stand_in() -> None: ...

        function = self._function or stand_in
        if not self._form.types:
            return KnownTypes.of(function)
        stand_in.__annotations__ = {str(index): kind for index, kind in enumerate(self._form.types)}
        return KnownTypes.of(stand_in)

    def pack(self, value: object, *, ours: bool = False) -> object:
        """``ours`` marks a plain value of the guard's own, which the form never sees."""
        packed: dict[str, object] = {_MARK: _VERSION, "ours": ours}
        if self._saving:
            try:
                packed["value"] = encode(value if ours else self._form.save(value), self._types())
            except Exception as error:
                raise CheckpointError(f"{self._what} cannot be saved: {error}") from error
        self._made.append((packed, value))
        return packed

    def unpack(self, packed: Any) -> tuple[Any, bool]:
        """Return the value, and whether it is the guard's own."""
        for made, value in self._made:
            if made is packed:
                return value, packed["ours"]
        if type(packed) is not dict or _MARK not in packed:
            return packed, False  # Given by whoever settled the call.
        if packed[_MARK] != _VERSION:
            raise CorruptData(f"{self._what} was saved by a later version of agentguard")
        value = decode(packed["value"], self._types())
        return value if packed["ours"] else self._form.load(value), packed["ours"]
