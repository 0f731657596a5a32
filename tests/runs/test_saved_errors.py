"""A replayed error reads as the first one did, and the same ``except`` clauses catch it."""

import asyncio
import socket
import threading
import urllib.error
from email.message import Message

import anthropic
import boto3
import grpc
import httpx
import pydantic
import pytest
import requests
from botocore.stub import Stubber

import agentguard as ag
from agentguard import sync
from agentguard._codec.errors.saved import describe, rebuild
from agentguard._codec.known import KnownTypes
from agentguard._http import llm_sdks
from agentguard._stores.memory import MemoryStore
from tests.support import virtual


class Unusual(Exception):
    def __init__(self, *, account):
        super().__init__(f"no such account: {account}")
        self.account = account


def invalid():
    try:
        pydantic.create_model("Order", number=int)(number="many")
    except pydantic.ValidationError as error:
        return error


def chained():
    error = RuntimeError("outer")
    error.__cause__ = KeyError("inner")
    return error


def unparsable():
    try:
        compile("print(1 2)", "answer.py", "exec")
    except SyntaxError as error:
        return error


class Refusal(Exception):
    def __init__(self):
        self.status_code, self.headers, self.response = 403, None, None


def too_many_requests():
    headers = Message()
    headers["Retry-After"] = "7"
    return urllib.error.HTTPError("http://127.0.0.1/", 429, "Slow down", headers, None)


def refused_by_requests():
    response = requests.Response()
    response.request = requests.Request("POST", "http://127.0.0.1/pay").prepare()
    response.status_code, response.reason, response.url = 402, "Payment Required", response.request.url
    response.headers["Retry-After"], response._content = "7", '{"code": "Zoë"}'.encode()
    try:
        response.raise_for_status()
    except requests.HTTPError as error:
        return error


def exchange(error):
    request, response = error.request, error.response
    answer = response.status_code, bool(response), response.headers["Retry-After"], response.content, response.json()
    return type(response), request.method, str(response.url), *answer


REQUEST = httpx.Request("GET", "http://127.0.0.1")
REFUSAL = httpx.Response(402, headers={"Retry-After": "7"}, json={"code": "Zoë"}, request=REQUEST)
ERRORS = [
    (FileNotFoundError(2, "No such file", "a.txt"), lambda error: (error.errno, error.filename)),
    (KeyError("price"), lambda error: error.args),
    (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), lambda error: error.object),
    (Unusual(account=7), lambda error: error.account),
    (invalid(), lambda error: [each["loc"] for each in error.errors()]),
    (chained(), lambda error: repr(error.__cause__)),
    (ExceptionGroup("both", [KeyError(1), OSError("gone")]), lambda error: list(map(repr, error.exceptions))),
    (httpx.HTTPStatusError("402", request=REQUEST, response=REFUSAL), exchange),
    (refused_by_requests(), exchange),
    (too_many_requests(), lambda error: (error.code, error.headers["Retry-After"])),
    (Refusal(), lambda error: (error.status_code, error.headers, error.response)),
    (urllib.error.URLError(ConnectionRefusedError(111, "no")), lambda error: (type(error.reason), error.args[0].errno)),
    (unparsable(), lambda error: (error.msg, error.lineno, error.offset, error.text)),
    (ag.BudgetExceeded("late", path="a/b", partial=[1], token=object()), lambda error: (error.path, error.partial)),
]


async def replay_of(error, **options):
    @ag.step(idempotent=True, key=lambda: 0, **{"attempts": 1, **options})
    async def check():
        raise error

    @ag.step(idempotent=False)
    async def refund():
        pass

    store = MemoryStore()
    for _ in range(2):
        async with ag.resumable("order", store=store):
            try:
                await check()
            except Exception as raised:
                await refund()
                caught = raised
    assert caught is not error
    return caught


@pytest.mark.parametrize(("error", "facts"), ERRORS, ids=[type(error).__name__ for error, _ in ERRORS])
@virtual
async def test_a_replayed_error_keeps_its_class_text_and_attributes(error, facts):
    replayed = await replay_of(error)
    assert (type(replayed), str(replayed), facts(replayed)) == (type(error), str(error), facts(error))


@virtual
async def test_a_timeout_replays_as_anthropics_error_only_if_it_was_one():
    for_the_sdk = llm_sdks._also_anthropics(anthropic, ag.BudgetExceeded)
    assert type(await replay_of(ag.BudgetExceeded("late"))) is ag.BudgetExceeded
    replayed = await replay_of(for_the_sdk("late", path="call"))
    assert isinstance(replayed, anthropic.AnthropicError) and isinstance(replayed, ag.BudgetExceeded)
    assert (str(replayed), replayed.path) == ("late", "call")


def rebuilt_as(name, error):
    saved = describe(error, KnownTypes())
    return rebuild(saved._replace(classes=(name, *saved.classes[1:])), KnownTypes())


class MislaidOrder(KeyError, ValueError):
    pass


@pytest.mark.parametrize(
    "name", ["NoSuchOrder", "TooManyStrays"], ids=["no class has its name", "another class has it"]
)
def test_an_error_whose_class_is_not_loaded_replays_with_all_its_bases_and_no_others(name):
    replayed = rebuilt_as(f"unloaded:{name}", MislaidOrder("price"))
    assert (type(replayed).__name__, type(replayed).__bases__) == (name, (KeyError, ValueError))


def test_an_error_whose_class_has_changed_module_replays_as_that_class():
    assert type(rebuilt_as("earlier:MislaidOrder", MislaidOrder("price"))) is MislaidOrder


def aws_client(service):
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none", "region_name": "us-east-1"}
    return boto3.Session(**keys).client(service, endpoint_url="http://127.0.0.1:1")


def test_an_aws_error_replays_as_that_of_a_client_which_has_not_been_used_yet():
    made, asked = [], []

    @sync.step(idempotent=False)
    def create_table():
        made.append("orders")

    def main():
        tables, functions = aws_client("dynamodb"), aws_client("lambda")

        @sync.step(idempotent=True, key=lambda: 0)
        def describe():
            asked.append("orders")
            with Stubber(tables) as stub:
                stub.add_client_error("describe_table", "ResourceNotFoundException")
                tables.describe_table(TableName="orders")

        with sync.resumable("set-up") as run:
            try:
                describe()
            except tables.exceptions.ResourceNotFoundException as error:
                create_table()
                code = error.response["Error"]["Code"]
        assert functions.exceptions.ResourceNotFoundException is not tables.exceptions.ResourceNotFoundException
        return code, run.resumed

    assert [main(), main()] == [("ResourceNotFoundException", False), ("ResourceNotFoundException", True)]
    assert (asked, made) == (["orders"], ["orders"])


@virtual
async def test_an_error_replays_as_every_class_that_has_its_name():
    def make_class():
        class Refused(Exception):
            pass

        return Refused

    older, newer = make_class(), make_class()
    assert isinstance(await replay_of(older("no")), older)
    assert isinstance(await replay_of(newer("no")), newer)


def test_a_key_in_a_request_or_a_response_is_not_stored():
    request = httpx.Request("GET", "http://ann:SECRET@127.0.0.1:81/SECRET?key=SECRET", headers={"x-key": "SECRET"})
    response = httpx.Response(401, headers={"set-cookie": "SECRET"}, request=request)
    saved = describe(httpx.HTTPStatusError("401", request=request, response=response), KnownTypes())
    assert "SECRET" not in repr(saved)
    assert rebuild(saved, KnownTypes()).request.url == "http://127.0.0.1:81"


def test_errors_that_hold_each_other_are_saved():
    one, other = RuntimeError("one"), RuntimeError("other")
    one.first = one.second = other
    other.first = other.second = one
    assert str(rebuild(describe(one, KnownTypes()), KnownTypes()).second.first) == "one"


def call_nobody():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with grpc.insecure_channel(f"127.0.0.1:{deaf.getsockname()[1]}", [("grpc.enable_http_proxy", 0)]) as channel:
            channel.unary_unary("/shop/Stock")(b"")


def test_a_grpc_error_keeps_its_code_in_a_replay_and_from_a_worker():
    # Called in a worker, since gRPC's threads would stay in this process and disturb the tests that fork.
    with pytest.raises(grpc.RpcError) as caught:
        sync.step(call_nobody, isolate="process")()
    replayed = asyncio.run(replay_of(caught.value, attempts=2, backoff=0))
    assert caught.value.code() is replayed.code() is grpc.StatusCode.UNAVAILABLE
    assert "127.0.0.1" in replayed.details()


@virtual
async def test_a_replay_survives_a_retry_rule_that_reads_what_was_not_saved():
    error = RuntimeError("busy")
    error.lock = threading.Lock()
    replayed = await replay_of(error, attempts=2, retry_on=lambda error: error.lock.locked())
    assert (type(replayed), str(replayed)) == (RuntimeError, "busy")
