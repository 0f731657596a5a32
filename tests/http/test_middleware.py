import math
import random
import time

import anyio
import httpx
import pytest
from opentelemetry import trace
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route
from websockets.sync.client import connect

import agentguard as ag
from agentguard import testing
from agentguard.http import BudgetMiddleware, guard
from tests.http import service
from tests.http.clients import NO_CERTIFICATES, PATIENCE
from tests.http.servers import in_another_process

OURS, GRPC, ENVOY = "agentguard-timeout-ms", "grpc-timeout", "x-envoy-expected-rq-timeout-ms"


@pytest.fixture(scope="module")
def url():
    with in_another_process("tests.http.service") as url:
        httpx.get(url + "/left", timeout=60, trust_env=False)
        yield url


@pytest.fixture
def client(url):
    with guard(httpx.Client(base_url=url, timeout=PATIENCE, verify=NO_CERTIFICATES)) as client:
        yield client


def granted(headers, **options):
    """The seconds that the app is given, or the status if it is never called."""
    seen = []

    async def app(scope, receive, send):
        seen.append(ag.remaining())

    async def send(message):
        seen.append(message.get("status"))

    scope = {"type": "http", "headers": [(name.encode(), value.encode("latin-1")) for name, value in headers]}
    testing.run(BudgetMiddleware(app, **options), scope, None, send)
    return seen[0]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ([], 100),
        ([(OURS, "1500")], 1.5),
        ([(OURS, "999999999")], 100),
        ([(GRPC, "1M")], 60),
        ([(GRPC, "250m")], 0.25),
        ([(GRPC, "99999999H")], 100),
        ([(ENVOY, "2000")], 2),
        ([(ENVOY, "0")], 100),
        ([(OURS, "9000"), (GRPC, "3S"), (ENVOY, "5000"), (OURS, "-1")], 3),
        ([(OURS, "0")], 504),
    ],
)
def test_the_shortest_valid_header_wins_up_to_the_maximum(headers, seconds):
    assert granted(headers, max_seconds=100) == pytest.approx(seconds)


@pytest.mark.parametrize("name", [OURS, GRPC, ENVOY])
@pytest.mark.parametrize(
    "value", ["", "soon", "-5", "nan", "inf", "1e3", "1_0", "²", "5s", "123456789S", "9" * 5000], ids=lambda v: v[:12]
)
def test_a_malformed_value_is_ignored(name, value):
    assert granted([(name, value)]) == math.inf


def test_no_value_gets_more_than_the_maximum():
    chance = random.Random(1)
    for _ in range(200):
        value = "".join(chance.choices("0123456789HMSmun-.e ", k=chance.randrange(6)))
        seconds = granted([(chance.choice([OURS, GRPC, ENVOY]), value)], max_seconds=7)
        assert seconds <= 7 or seconds == 504


@pytest.mark.parametrize("value", [0, -1, math.nan, "5"])
def test_a_bad_maximum_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="max_seconds"):
        BudgetMiddleware(service.left, max_seconds=value)


def test_a_guarded_client_hands_its_budget_and_trace_to_another_process(client):
    context = trace.SpanContext(0xABC, 0xDEF, is_remote=False, trace_flags=trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(context)), ag.budget(10):
        answer = client.get("/left").json()
    assert 5 < answer["left"] <= 10
    assert int(answer["trace"], 16) == 0xABC


@pytest.mark.parametrize("path", ["/polite", "/stubborn", "/blocking", "/checking"])
def test_expiry_is_answered_with_504_whatever_the_handler_does(client, path):
    response = client.get(path, headers={OURS: "150"})
    assert response.status_code == 504 and response.elapsed.total_seconds() >= 0.14
    assert client.get("/left").json()["left"] > 20


def test_the_apps_own_error_stays_a_500(client):
    assert client.get("/broken", headers={OURS: "5000"}).status_code == 500


def test_a_response_that_has_begun_is_broken_off_and_never_looks_whole(client):
    with client.stream("GET", "/begun", headers={OURS: "400"}) as response:
        assert response.status_code == 200
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()


def test_a_background_task_outlives_the_callers_deadline(client):
    client.get("/background", headers={OURS: "400"}).raise_for_status()
    with ag.budget(PATIENCE):
        while "background" not in client.get("/left").json()["notes"]:
            time.sleep(0.05)


def test_the_next_request_on_a_connection_inherits_neither_budget_nor_trace(client):
    traceparent = f"00-{0xABC:032x}-{0xDEF:016x}-01"
    client.post("/left", content=bytes(1 << 20), headers={OURS: "5000", "traceparent": traceparent})
    answer = client.get("/left").json()
    assert answer["left"] > 20 and int(answer["trace"], 16) != 0xABC


def test_lifespan_and_websockets_pass_through(client, url):
    assert client.get("/left").json()["notes"][0] == "started with inf"
    with connect(url.replace("http", "ws") + "/talk", additional_headers={OURS: "1"}, proxy=None) as websocket:
        assert websocket.recv(PATIENCE) == "inf"


@pytest.mark.anyio
async def test_it_works_as_a_frameworks_own_middleware_on_either_loop():
    async def sleepy(request):
        await anyio.sleep(60)

    routes = [Route("/sleepy", sleepy), Route("/checking", service.checking), Route("/left", service.left)]
    app = Starlette(routes=routes, middleware=[Middleware(BudgetMiddleware, max_seconds=0.2)])
    async with guard(httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")) as client:
        statuses = [(await client.get(route.path)).status_code for route in routes]
        assert statuses == [504, 504, 200]
        with pytest.raises(ag.BudgetExceeded, match="'call'"), ag.budget(0.05, name="call"):
            await client.get("/sleepy")
