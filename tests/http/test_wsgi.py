"""The WSGI middleware around a real Flask app, on a real server that checks the protocol."""

import threading
import time
from wsgiref.validate import validator

import flask
import pytest
import requests
from opentelemetry import trace
from werkzeug.serving import make_server

import agentguard as ag
from agentguard.http import WSGIBudgetMiddleware, guard

OURS = "agentguard-timeout-ms"


def wait_for_expiry():
    time.sleep(ag.remaining() + 0.01)


@pytest.fixture(params=[False, True], ids=["own 500", "propagates"])
def url(request):
    app = flask.Flask(__name__)
    app.config["PROPAGATE_EXCEPTIONS"] = request.param

    @app.get("/left")
    def left():
        same_thread = flask.request.environ["test.thread"] == threading.get_ident()
        trace_id = trace.get_current_span().get_span_context().trace_id
        return {"left": ag.remaining(), "same_thread": same_thread, "trace": trace_id}

    @app.get("/fetch")
    def fetch():
        with guard(requests.Session()) as session:
            return session.get(flask.request.args["url"]).text

    @app.get("/late")
    def late():
        wait_for_expiry()
        return "done"

    @app.get("/broken")
    def broken():
        raise ValueError

    @app.get("/stream")
    def stream():
        @flask.stream_with_context
        def chunks():
            if "hang" in flask.request.args:
                wait_for_expiry()
                ag.check()
            yield f"{ag.remaining():.0f}"
            if "stall" in flask.request.args:
                wait_for_expiry()
            yield " s"

        return chunks()

    guarded = validator(WSGIBudgetMiddleware(app, max_seconds=30))

    def outermost(environ, start_response):
        assert ag.remaining() == float("inf")
        return guarded(environ | {"test.thread": threading.get_ident(), "REMOTE_PORT": "1"}, start_response)

    server = make_server("127.0.0.1", 0, outermost, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


def test_a_view_continues_the_callers_budget_and_trace_in_the_servers_thread(url):
    answer = requests.get(url + "/left", headers={OURS: "9000", "traceparent": f"00-{7:032x}-{8:016x}-01"}).json()
    assert 4 < answer["left"] <= 9 and answer["same_thread"] and answer["trace"] == 7
    assert 25 < requests.get(url + "/left", headers={"grpc-timeout": "1H", OURS: "junk"}).json()["left"] <= 30


def test_time_that_runs_out_before_the_response_is_a_504(url, server, events):
    for path, milliseconds in ((f"/fetch?url={server.url}/trickle", "150"), ("/stream?hang", "50"), ("/left", "0")):
        response = requests.get(url + path, headers={OURS: milliseconds})
        assert (response.status_code, response.text) == (504, "The request timed out.\n")


def test_a_late_answer_and_other_errors_pass_through(url):
    assert requests.get(url + "/late", headers={OURS: "50"}).text == "done"
    assert requests.get(url + "/broken").status_code == 500


def test_a_stream_runs_in_the_budget_and_breaks_when_it_ends(url):
    assert requests.get(url + "/stream").text in ("29 s", "30 s")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        requests.get(url + "/stream?stall", headers={OURS: "300"})


def test_a_plain_list_reaches_the_server_as_it_is():
    body = [b"ok"]

    def app(environ, start_response):
        start_response("200 OK", [])
        return body

    assert WSGIBudgetMiddleware(app)({}, lambda status, headers: None) is body
