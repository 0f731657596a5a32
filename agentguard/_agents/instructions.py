"""A resumed conversation goes on with the instructions that it began with.

Instructions often hold today's date. Providers bind each reply to the instructions that it was given, so the new ones
would be refused, or would miss the cache. A change that the application makes from one turn to the next passes through.
"""

from agentguard._agents.new_results import AnyConversation
from agentguard._budgets.context import RunContext
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.fingerprints import fingerprint


class Instructions:
    """The instructions of one model call in a run. ``link`` is that of the conversation's last reply."""

    def __init__(self, run: RunContext, conversation: AnyConversation, link: str | None) -> None:
        self._run = run
        self._conversation = conversation
        self._given = fingerprint(conversation.instructions)
        self._agent = fingerprint(conversation.agent())
        self.digest = self._given if link is None else self._sent_before(link)
        """Of those to send."""

    def _sent_before(self, link: str) -> bytes:
        run = self._run
        if isinstance(in_this_entry := run.scratch.get(self._name_for(link)), dict):
            return bytes(in_this_entry.get(self._given, self._given))
        # The framework restored the conversation. Instructions that the run has sent stand for themselves.
        is_known = run.recall(_name_of_text(self._given)) is not None
        return self._given if is_known else run.recall(self._name_for(link)) or self._given

    def _name_for(self, link: str) -> str:
        return f"reply {fingerprint((self._agent, link)).hex()}"

    def to_send(self) -> object:
        saved = None if self.digest == self._given else self._run.recall(_name_of_text(self.digest))
        return self._conversation.instructions if saved is None else decode(saved)

    def save(self, link: str | None) -> None:
        """A request with them has got the reply that ``link`` stands for."""
        if self._run.recall(name := _name_of_text(self.digest)) is None:
            self._run.remember(name, encode(self.to_send()))
        if link is not None:
            self._run.remember(self._name_for(link), self.digest)

    def follow(self, link: str | None, sent: bytes | None) -> None:
        """The reply that ``link`` stands for, live or replayed, was given the instructions with the digest ``sent``."""
        self.digest = sent or self._given
        if link is not None:
            replaced = self._run.scratch.setdefault(self._name_for(link), {})
            assert isinstance(replaced, dict)
            replaced[self._given] = self.digest


def _name_of_text(digest: bytes) -> str:
    return f"instructions {digest.hex()}"
