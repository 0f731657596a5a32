"""How long the learning service waits, and how often its threads work."""

from typing import NamedTuple


class Intervals(NamedTuple):
    first_reading: float = 3.0
    """How long after the first reading of a store began anyone still waits for it."""
    tick: float = 1.0
    rest: float = 50.0
    """A look at the store is followed by a pause this many times as long, so a distant store is asked less often."""
    warm_up: float = 5.0
    """A process that lives for less than this would not see its training through."""
