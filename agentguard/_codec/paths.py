"""Says where in a value a part of it is, as in ``['sources'][1].lock``."""

import reprlib
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_short = reprlib.Repr()
_short.maxstring = 80


def describe(chain: Sequence[object]) -> str:
    """``chain`` runs from the whole value down to the part, each inside the one before."""
    steps = []
    holds_attributes = False
    for outer, inner in pairwise(chain):
        step = _step(outer, inner, holds_attributes)
        # The encoder reaches an instance's attributes through a dict that is no part of the value.
        holds_attributes = not step and (hasattr(outer, "_fields") or not isinstance(outer, _CONTAINERS))
        steps.append(step)
    return "".join(steps)


def _step(outer: object, inner: object, holds_attributes: bool) -> str:
    if isinstance(outer, dict):
        for key, item in outer.items():
            if key is inner:
                return " (in a key)"
            if item is inner:
                return f".{key}" if holds_attributes else f"[{_short.repr(key)}]"
    elif isinstance(outer, set | frozenset):
        return " (in a set)"
    elif isinstance(outer, list | tuple | deque):
        return next((f"[{index}]" for index, item in enumerate(outer) if item is inner), "")
    else:
        return next((f".{name}" for name, item in getattr(outer, "__dict__", {}).items() if item is inner), "")
    return ""
