"""What is retried, judged by the errors that real clients raise against a real socket."""

import asyncio
import json
import socket
import urllib.request

import aiohttp
import anthropic
import botocore.config
import botocore.session
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import agentguard as ag
from agentguard.http import guard
from agentguard.steps import is_transient
from tests.http.clients import NO_CERTIFICATES
from tests.http.servers import Server

MESSAGES = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


def by_httpx(library):
    def call(url, timeout):
        with library.Client(trust_env=False, verify=NO_CERTIFICATES) as client:
            client.get(url, timeout=timeout).raise_for_status()

    return call


def by_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=timeout).raise_for_status()


def by_urllib(url, timeout):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout) as response:
        response.read()


def by_urllib3(url, timeout):
    with urllib3.PoolManager() as pool:
        pool.request("GET", url, timeout=timeout, retries=0)


def by_aiohttp(url, timeout):
    async def get():
        limit = aiohttp.ClientTimeout(total=timeout)
        async with aiohttp.ClientSession(timeout=limit, raise_for_status=True) as session, session.get(url) as response:
            await response.read()

    asyncio.run(get())


def sdk_options(url, timeout, kind=httpx2.Client):
    client = kind(trust_env=False, verify=NO_CERTIFICATES)
    return {"base_url": url, "api_key": "x", "max_retries": 0, "timeout": timeout, "http_client": client}


def by_openai(url, timeout, stream=False):
    with openai.OpenAI(**sdk_options(url, timeout)) as client:
        list(client.chat.completions.create(model="m", messages=MESSAGES, stream=stream))


def by_anthropic(url, timeout, stream=False):
    with anthropic.Anthropic(**sdk_options(url, timeout)) as client:
        list(client.messages.create(model="m", max_tokens=1, messages=MESSAGES, stream=stream))


def by_pydantic_ai(url, timeout):
    async def run():
        async with openai.AsyncOpenAI(**sdk_options(url, timeout, httpx2.AsyncClient)) as client:
            await Agent(OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))).run("hello")

    asyncio.run(run())


def by_langchain_openai(url, timeout):
    ChatOpenAI(model="m", **sdk_options(url, timeout)).invoke("hello")


def by_langchain_anthropic(url, timeout):
    ChatAnthropic(model="m", base_url=url, api_key="x", max_retries=0, max_tokens=1, timeout=timeout).invoke("hello")


AWS = botocore.session.Session()


def by_botocore(url, timeout):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=timeout, proxies={})
    keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x"}
    client = AWS.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys)
    client.converse(modelId="m", messages=[{"role": "user", "content": [{"text": "hello"}]}])


MODEL_CLIENTS = [by_openai, by_anthropic, by_pydantic_ai, by_langchain_openai, by_langchain_anthropic]
CLIENTS = [by_httpx(httpx), by_httpx(httpx2), by_requests, by_urllib, by_aiohttp, by_botocore, *MODEL_CLIENTS]


def error_of(call, server, turn, timeout=30, **options):
    server.script[:] = [turn]
    with pytest.raises(Exception) as caught:
        call(server.url + "/script", timeout, **options)
    return caught.value


def refusal(status, headers=None, **error):
    return status, headers or {}, {"type": "error", "error": {"message": "no", **error}}


@pytest.mark.parametrize("call", [*CLIENTS, by_urllib3])
def test_every_clients_timeouts_and_lost_connections_pass(call, server):
    assert is_transient(error_of(call, server, "/drop"))
    assert is_transient(error_of(call, server, "/silent", timeout=0.05))
    assert is_transient(error_of(call, server, "/stall", timeout=0.05))
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        with pytest.raises(Exception) as caught:
            call(f"http://127.0.0.1:{unopened.getsockname()[1]}", 30)
    assert is_transient(caught.value)


@pytest.mark.parametrize("call", CLIENTS)
def test_every_clients_statuses_are_read(call, server):
    verdicts = {status: is_transient(error_of(call, server, refusal(status))) for status in (400, 404, 429, 503)}
    assert verdicts == {400: False, 404: False, 429: True, 503: True}
    assert not is_transient(error_of(call, server, refusal(500, {"x-should-retry": "false"})))
    assert is_transient(error_of(call, server, refusal(400, {"x-should-retry": "true"})))


@pytest.mark.parametrize("call", MODEL_CLIENTS)
def test_spent_credit_does_not_pass_and_a_providers_lock_timeout_does(call, server):
    assert not is_transient(error_of(call, server, refusal(429, code="insufficient_quota")))
    details = {"error_code": "enforced_spend_limit_reached"}
    assert not is_transient(error_of(call, server, refusal(429, type="rate_limit_error", details=details)))
    assert is_transient(error_of(call, server, refusal(409)))


def test_another_services_conflict_does_not_pass(server):
    assert not is_transient(error_of(by_requests, server, refusal(409)))


@pytest.mark.parametrize(
    ("code", "passes"),
    [("ThrottlingException", True), ("ValidationException", False), ("ServiceQuotaExceededException", False)],
)
def test_aws_throttles_with_a_400(server, code, passes):
    assert is_transient(error_of(by_botocore, server, (400, {"x-amzn-errortype": code}, {}))) is passes


@pytest.mark.parametrize("call", [by_openai, by_anthropic])
@pytest.mark.parametrize(
    ("kind", "passes"), [("overloaded_error", True), ("server_error", True), ("invalid_request_error", False)]
)
def test_an_error_inside_a_stream_is_read_from_its_body(call, server, kind, passes):
    event = f"event: error\ndata: {json.dumps(refusal(0, type=kind)[2])}\n\n".encode()
    error = error_of(call, server, (200, {"content-type": "text/event-stream"}, event), stream=True)
    assert is_transient(error) is passes


def test_an_sdk_that_has_no_time_to_retry_still_reaches_the_fallback(server):
    server.script[:] = [refusal(429, {"retry-after": "100"})]

    @ag.step(fallback=lambda error: "stale")
    def ask():
        options = {**sdk_options(server.url + "/script", 30), "max_retries": 2}
        guard(options["http_client"])
        with openai.OpenAI(**options) as client:
            client.chat.completions.create(model="m", messages=MESSAGES)

    with ag.budget(60):
        assert asyncio.run(ask()) == "stale"
