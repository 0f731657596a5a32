import random

import genai_prices
import pytest
from genai_prices.data import providers

import agentguard as ag
from agentguard._spend import ModelRequest, Usage, hold_request
from agentguard._spend.prices import Price
from tests.support import run_script, virtual


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "perplexity", "x-ai"])
def test_costs_match_genai_prices_and_never_pass_the_worst_case(provider):
    chance, compared = random.Random(provider), 0
    for model in next(each for each in providers if each.id == provider).models:
        size = chance.choice([2000, 900_000])
        read, written, long = (chance.randint(0, size // 3) for _ in range(3))
        usage = Usage(size, 700, read, written + long, long, 300, 0, chance.choice([None, "priority", "flex"]))
        price = Price(ModelRequest(model.id, size, provider=provider, service_tier=usage.service_tier, long_cache=True))
        if not price.is_known:
            continue
        theirs = genai_prices.Usage(
            input_tokens=size,
            output_tokens=700,
            cache_read_tokens=read,
            cache_write_tokens=written + long,
            cache_write_1h_tokens=long,
            output_reasoning_tokens=300,
        )
        context = usage.service_tier and {"service_tier": usage.service_tier}
        expected = genai_prices.calc_price(theirs, model.id, provider_id=provider, price_context=context)
        assert price.cost(usage).dollars == pytest.approx(float(expected.total_price)), model.id
        assert price.cost(usage).dollars <= price.worst(size, 700).dollars
        compared += 1
    assert compared >= 3


@pytest.mark.parametrize("model", ["gpt-4o", "openai:gpt-4o", "openai/gpt-4o", "GPT-4o-2024-08-06"])
def test_a_model_behind_a_proxy_has_its_makers_price(model):
    assert Price(ModelRequest(model, 0, url="http://127.0.0.1/v1")).cost(Usage(1_000_000, 0)).dollars == 2.5


@pytest.mark.parametrize("as_function", [False, True])
def test_configured_prices_come_first(as_function):
    table = {"gpt-4o": {"input": 1, "output": 2, "cache_read": 0.5}}
    ag.configure(prices=table.get if as_function else table)
    assert Price(ModelRequest("gpt-4o", 0)).cost(Usage(3_000_000, 1_000_000, 1_000_000, 1_000_000)).dollars == 4.5
    assert Price(ModelRequest("gpt-4o-mini", 0)).is_known


@pytest.mark.parametrize("rates", [3, {"input": 1}, {"input": 1, "output": -1}, {"input": 1, "output": 1, "typo": 1}])
def test_a_bad_price_is_refused_with_its_model(rates):
    with pytest.raises((TypeError, ValueError), match="'mine'"):
        ag.configure(prices={"mine": rates})


@virtual
async def test_a_model_with_no_price_is_refused_only_under_a_dollar_cap():
    request = ModelRequest("home-made", 10, 10)
    with ag.budget(tokens=100) as scope:
        (await hold_request(request)).settle(Usage(5, 5))
        with ag.budget(dollars=1), pytest.raises(ValueError, match="'home-made' has no price"):
            await hold_request(request)
    assert scope.spent.tokens == 10


def test_without_the_extra_the_error_names_it():
    script = """
        import asyncio, sys
        sys.modules["genai_prices"] = None
        import agentguard as ag
        from agentguard._spend import ModelRequest, hold_request

        try:
            with ag.budget(dollars=1):
                asyncio.run(hold_request(ModelRequest("gpt-4o", 10)))
        except ag.MissingExtra as error:
            print(error)
    """
    output = run_script(script)[1]
    assert "'gpt-4o' has no price" in output and "'prices' extra" in output
