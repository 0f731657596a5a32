"""Notices a run that calls an effect with new arguments while its earlier calls have not been met again.

Such a call (a timestamp in the arguments, say) is most likely the same effect under a new identity.
"""

from agentguard._runs.state import Effect


class Ledger:
    def __init__(self, effects: dict[bytes, Effect]) -> None:
        self._unmatched: dict[tuple[bytes | None, bytes], dict[bytes, Effect]] = {}
        self.beneath: dict[bytes, dict[bytes, Effect]] = {}
        """For each call, the effects inside it."""
        self._entered: set[bytes] = set()
        for call, effect in effects.items():
            self.add(call, effect)
            self._expect(call, effect)

    def add(self, call: bytes, effect: Effect) -> None:
        if effect.scope is not None:
            for ancestor in effect.ancestors:
                self.beneath.setdefault(ancestor, {})[call] = effect

    def remove(self, call: bytes, effect: Effect) -> None:
        for ancestor in effect.ancestors:
            self.beneath.get(ancestor, {}).pop(call, None)

    def _expect(self, call: bytes, effect: Effect) -> None:
        if effect.scope is not None:
            self._unmatched.setdefault((effect.scope, effect.function), {})[call] = effect

    def match(self, call: bytes, effect: Effect) -> None:
        self._unmatched.get((effect.scope, effect.function), {}).pop(call, None)

    def enter(self, call: bytes) -> None:
        """A call with effects inside it has been reached: they are its business now, whether or not it runs."""
        self._entered.add(call)

    def close(self, call: bytes) -> None:
        """A call will not run again, so the effects inside it will never be met."""
        for inner, effect in self.beneath.pop(call).items():
            self.match(inner, effect)
        self._entered.discard(call)

    def retry(self, call: bytes) -> None:
        """A call starts over, and should make the same effects as before."""
        for inner, effect in self.beneath[call].items():
            self._expect(inner, effect)
            self._entered.difference_update(effect.ancestors[effect.ancestors.index(call) + 1 :])

    def diverges(self, new: Effect) -> bool:
        earlier = self._unmatched.get((new.scope, new.function))
        if not earlier:
            return False
        ours = set(new.ancestors)
        return any(
            all(ancestor in ours or ancestor not in self._entered for ancestor in effect.ancestors)
            for effect in earlier.values()
        )
