"""Prices: from the ``prices`` setting, or else from the data that comes with genai-prices."""

import importlib
import time
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any, NamedTuple

from agentguard._base import checks
from agentguard._base.errors import MissingExtra
from agentguard._base.extras import needs_extra
from agentguard._base.settings import settings
from agentguard._budgets.meters import Spend
from agentguard._runtime.loop import running_loop
from agentguard._runtime.process import critical_section, on_fork, start_thread
from agentguard._spend.models import ModelRequest
from agentguard._spend.usage import Usage

_MILLION = 1e6
_PERIOD = 900
"""Prices change by date and by time of day, on whole quarters of an hour."""


class Rates(NamedTuple):
    """Dollars for a million tokens, or for a thousand searches or requests."""

    input: float = 0.0
    output: float = 0.0
    cache_read: float = 0.0
    cache_write: float = 0.0
    cache_write_1h: float = 0.0
    reasoning: float = 0.0
    audio_input: float = 0.0
    audio_output: float = 0.0
    web_searches: float = 0.0
    requests: float = 0.0

    @classmethod
    def of(cls, given: Mapping[str, float]) -> "Rates":
        """A rate that is not given is that of the tokens which it is a part of."""
        inputs, outputs = given.get("input", 0.0), given.get("output", 0.0)
        written = given.get("cache_write", inputs)
        return cls(inputs, outputs, inputs, written, written, outputs, inputs, outputs)._replace(**given)


Tiers = tuple[tuple[int, Rates], ...]
"""Each set of rates, with the input size above which it applies to the whole request. In rising order."""
_FREE: Tiers = ((0, Rates()),)


class Price:
    """What one model charges for one request."""

    def __init__(self, request: ModelRequest) -> None:
        self._request = request
        self._period = int(time.time() // _PERIOD)
        self._possible: set[Tiers] = set()
        own = settings.prices
        given = own(request.model) if callable(own) else own and own.get(request.model)
        self._own = ((0, Rates.of(checks.price(f"the price of {request.model!r}", given))),) if given else None
        if self._own is None:
            load_in_background()

    async def ready(self) -> None:
        """Wait for the published prices, whose import would stop the event loop for a fifth of a second."""
        if self._own is None and not _loading.done():
            loop = running_loop()
            loaded = loop.flag()
            _loading.add_done_callback(lambda _: loop.call_soon(loaded.set))
            with loop.real_work(takes_no_time=True):
                await loaded.wait()

    def _tiers(self, service_tier: str | None, period: int) -> Tiers | None:
        request = self._request
        return self._own or _published(request.model, request.provider, request.url, service_tier, period)

    @property
    def is_known(self) -> bool:
        return self._tiers(None, self._period) is not None

    def require(self, path: str) -> None:
        """Refuse a model that a dollar cap could not hold."""
        if self.is_known:
            return
        model = self._request.model
        advice = f'ag.configure(prices={{{model!r}: {{"input": 1.25, "output": 10}}}}), in dollars a million tokens'
        cap = f"budget {path!r}" if path else "a budget"
        problem = f"model {model!r} has no price, so it cannot be called under the dollar cap of {cap}"
        try:
            with needs_extra("prices"):
                importlib.import_module("genai_prices")
        except MissingExtra as error:
            raise MissingExtra(f"{problem}: {error}, or call {advice}") from error
        raise ValueError(f"{problem}: call {advice}")

    def worst(self, input_tokens: int, output_tokens: int) -> Spend:
        """The cost at the dearest rates that can apply."""
        if not self._possible:
            # The tier that was asked for may be refused, and a price may change while the request is under way.
            asked, periods = {None, self._request.service_tier}, (self._period, self._period + 1)
            self._possible = {self._tiers(tier, period) or _FREE for tier in asked for period in periods}
        dollars = 0.0
        for tiers in self._possible:
            rates = _rates_at(tiers, input_tokens)
            per_input = max(rates.input, rates.cache_write, rates.cache_write_1h if self._request.long_cache else 0)
            tokens = input_tokens * per_input + output_tokens * max(rates.output, rates.reasoning)
            dollars = max(dollars, tokens / _MILLION + rates.requests / 1000)
        return Spend(input_tokens + output_tokens, round(dollars, 12))

    def cost(self, usage: Usage) -> Spend:
        rates = _rates_at(self._tiers(usage.service_tier, self._period) or _FREE, usage.input)
        tokens = (
            max(0, usage.input - usage.cache_read - usage.cache_write - usage.audio_input) * rates.input
            + usage.cache_read * rates.cache_read
            + max(0, usage.cache_write - usage.cache_write_1h) * rates.cache_write
            + usage.cache_write_1h * rates.cache_write_1h
            + usage.audio_input * rates.audio_input
            + max(0, usage.output - usage.reasoning - usage.audio_output) * rates.output
            + usage.reasoning * rates.reasoning
            + usage.audio_output * rates.audio_output
        )
        dollars = tokens / _MILLION + (usage.web_searches * rates.web_searches + rates.requests) / 1000
        return Spend(usage.input + usage.output, round(dollars, 12))


def _rates_at(tiers: Tiers, input_tokens: int) -> Rates:
    for start, rates in reversed(tiers):
        if input_tokens > start:
            return rates
    return tiers[0][1]


_PUBLISHED_NAMES = {
    **{name: f"{name}_mtok" for name in ("input", "output", "cache_read", "cache_write", "cache_write_1h")},
    "reasoning": "output_reasoning_mtok",
    "audio_input": "input_audio_mtok",
    "audio_output": "output_audio_mtok",
    "web_searches": "web_searches_kcount",
    "requests": "requests_kcount",
}


@cache
def _bundled_data() -> Any:
    """Never the process's current snapshot, which another library may be updating from the network."""
    try:
        providers = importlib.import_module("genai_prices.data").providers
    except ImportError:
        return None
    return importlib.import_module("genai_prices.data_snapshot").DataSnapshot(providers, from_auto_update=False)


_loading: Future[None] = Future()


@cache
def load_in_background() -> None:
    def load() -> None:
        # A failure is met again, and raised, by whoever needs a price.
        with suppress(Exception), critical_section():
            _bundled_data()
        with suppress(InvalidStateError):
            _loading.set_result(None)

    start_thread("prices", load)


on_fork(in_child=load_in_background.cache_clear)


def _find_model(model: str, provider: str | None, url: str | None) -> Any:
    if (data := _bundled_data()) is None:
        return None
    prefix, _, bare = model.replace(":", "/", 1).partition("/")
    # The address says most about who bills. A proxy or a gateway is taken to charge what the model's maker does.
    searches: list[tuple[str, str | None, str | None]] = [(model, None, url)] if url else []
    searches += [(model, provider, None), (model, None, None), *([(bare, prefix, None)] if bare else [])]
    for name, provider_id, address in searches:
        with suppress(LookupError):
            return data.find_provider_model(name, None, provider_id, address)[1]
    return None


@lru_cache(maxsize=1024)
def _published(model: str, provider: str | None, url: str | None, tier: str | None, period: int) -> Tiers | None:
    if (found := _find_model(model, provider, url)) is None:
        return None
    when = datetime.fromtimestamp(period * _PERIOD, UTC)
    prices = found.get_prices(when, tier and {"service_tier": tier, "speed": tier})
    given = {name: price for name, key in _PUBLISHED_NAMES.items() if (price := getattr(prices, key)) is not None}
    if not given and any(vars(prices).values()):
        return None  # It is priced by the second or by the page.

    def rate_above(price: Any, start: int) -> float:
        passed = [each.price for each in getattr(price, "tiers", ()) if each.start <= start]
        return float(passed[-1] if passed else getattr(price, "base", price))

    starts = sorted({0, *(each.start for price in given.values() for each in getattr(price, "tiers", ()))})
    return tuple(
        (start, Rates.of({name: rate_above(price, start) for name, price in given.items()})) for start in starts
    )
