"""Holds and settles a model request that passes through a guarded client, whichever library that is."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from agentguard._base.errors import SpendExceeded
from agentguard._base.logs import log_once
from agentguard._budgets.scope import current_scope
from agentguard._http import llm_sdks
from agentguard._http.llm_replies import ReplyReader
from agentguard._http.llm_requests import RequestBody, api_of, is_signed
from agentguard._spend import Hold, ModelRequest, Usage, is_capped
from agentguard._spend.holds import RequestClaim, count_only, open_hold
from agentguard._spend.prices import load_in_background
from agentguard._spend.tab import Tab

_UNMETERED = re.compile(r"/(images|audio|videos|batches|fine_tuning|threads|responses/compact)\b")


class Metering:
    """One request. With no cap it is sent as it is, and only its reply is read."""

    claim: RequestClaim | None = None
    """What must be granted before the request is sent."""
    _hold: Hold | None = None
    _body: RequestBody | None = None
    _reader: ReplyReader | None = None
    _decode: Callable[[bytes], bytes] | None = None
    _signed = _is_guarded_agents = _ended = False

    def __init__(self, url: str) -> None:
        self._url = url
        self._scope = current_scope()
        self._encoded: list[bytes] = []

    @classmethod
    def of(cls, origin: str, path: str, headers: Mapping[str, str], content: bytes | None) -> "Metering | None":
        """For a POST. None if it is no model request. ``content`` is None if the body is a stream."""
        api = api_of(path)
        if api is None or content is None:
            unmetered = api is None and llm_sdks.RETRIES_TAKEN in headers and _UNMETERED.search(path)
            if (api or unmetered) and is_capped():
                what = unmetered[0] if unmetered else f"/{api} with a streamed body"
                log_once(f"requests to {what} are not metered, so no cap covers them: charge them with spend()")
            return None
        metering = cls(origin + path)
        if is_capped():
            metering._body = RequestBody.read(api, path, content)
            if metering._body is None:
                return None
            metering._signed = is_signed(headers)
        else:
            load_in_background()  # While the model answers.
        outer = None if api == "embeddings" else open_hold.get()
        is_retry = outer is not None and headers.get(llm_sdks.RETRIES_TAKEN, "0") != "0"
        if outer is not None and not outer.taken_over and not outer.settled:
            outer.taken_over, metering._hold, metering._is_guarded_agents = True, outer, True
        elif metering._body is not None:
            request = metering._body.describe(metering._url, signed=metering._signed)
            metering._is_guarded_agents = is_retry
            metering.claim = _claim_again(outer, request) if outer and is_retry else RequestClaim(request)
        return metering

    def granted(self, hold: Hold) -> None:
        self._hold = hold

    def changes(self) -> tuple[bytes, dict[str, str]] | None:
        """The body to send in place of the caller's, with the headers that go with it."""
        if self._body is None or self._hold is None or self._hold.max_output is None or self._signed:
            return None
        content = self._body.limited(self._hold.max_output)
        if content is None:
            return None
        headers = {"content-length": str(len(content))}
        if self._body.asked_for_usage:
            headers["accept-encoding"] = "identity"  # A chunk cannot be taken out of a compressed stream.
        return content, headers

    def answered(self, status: int, content_type: str, decode: Callable[[bytes], bytes] | None = None) -> None:
        """``decode`` is for a body that will be fed still compressed."""
        if status >= 300:
            self.not_sent()
            return
        self._decode = decode
        hide_usage = self._body is not None and self._body.asked_for_usage and decode is None
        if "json" in content_type or "event-stream" in content_type:
            self._reader = ReplyReader(streamed="event-stream" in content_type, hide_usage=hide_usage)

    def feed(self, chunk: bytes) -> bytes:
        """Returns what the caller should get, which may be nothing."""
        if self._reader is None:
            return chunk
        if self._decode is not None:
            self._encoded.append(chunk)
            return chunk
        chunk = self._reader.feed(chunk)
        if self._reader.complete:
            self._settle(self._reader)  # Now, as a client closes a stream at its last event.
        return chunk

    def finish(self) -> bytes:
        """The body has been read to its end. Returns what was held back of it."""
        reader, rest = self._reader, b""
        if reader is not None:
            self._feed_encoded(reader)
            rest = reader.finish()
            if reader.complete:
                self._settle(reader)
        self.close()
        return rest

    def _feed_encoded(self, reader: ReplyReader) -> None:
        encoded, self._encoded = self._encoded, []
        if encoded and self._decode is not None:
            with suppress(Exception):  # The client reports a damaged body itself.
                reader.feed(self._decode(b"".join(encoded)))

    def close(self) -> None:
        """A reply that has not been settled by now was cut off, or reported no usage."""
        if self._ended:
            return
        if self._reader is not None:
            self._feed_encoded(self._reader)
            if self._reader.complete:
                with suppress(SpendExceeded):
                    self._settle(self._reader)
        self._ended = True
        # Where the usage was in a form that we cannot read, the agent's framework may still have it.
        if self._hold is not None and not (self._is_guarded_agents and self.claim is None and self._reader is None):
            self._hold.settle(None)

    def not_sent(self) -> None:
        self._ended = True
        if self._hold is not None:
            self._hold.release()

    def fail(self, error: BaseException) -> None:
        """The request raised before it had an answer."""
        self._ended = True
        if self._hold is not None:
            self._hold.fail(error)

    def _settle(self, reader: ReplyReader) -> None:
        if self._ended:
            return
        self._ended = True
        usage, hold = Usage.from_reply(reader.reply), self._hold
        if hold is None:
            if usage is not None and isinstance(model := reader.reply.get("model"), str):
                count_only(ModelRequest(model, 0, url=self._url), Tab(self._scope)).settle(usage)
            return
        hold.settle(usage)
        if usage is not None and self._body is not None:
            self._body.remember(usage)
        if reader.cut_a_tool_call and hold.lowered and not self._signed and not self._is_guarded_agents:
            raise hold.cut_short()


def _claim_again(first: Hold, request: ModelRequest) -> RequestClaim:
    """For an SDK's own retry of a guarded agent's request, whose size the agent guard knows better."""
    known = replace(first.request, max_output=first.max_output, fixed_output=request.fixed_output)
    return RequestClaim(known, first.last_turn if first.final else None, first.final)
