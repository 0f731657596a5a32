import signal
import socket
import subprocess
import sys
from pathlib import Path

import click
import httpx
import pytest

import agentguard as ag
from agentguard._cli import main
from tests.dashboard.samples import generate_history
from tests.history.helpers import Meddled, record, row

VIEWS = ["", "api/overview", "api/task?name=lint", "api/model", "api/runs", "api/attention", "api/pools"]


def get(url, method="GET", **headers):
    return httpx.request(method, url, headers=headers, trust_env=False, timeout=120)


@pytest.mark.parametrize("host", ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80", ""])
def test_a_foreign_host_header_is_refused(serve, store, host):
    url = serve(store)
    assert {get(url + view, Host=host).status_code for view in VIEWS} == {403}


@pytest.mark.parametrize("host", ["localhost:9000", "127.0.0.1", "[::1]:9000"])
def test_loopback_names_are_served_on_any_port_so_that_tunnels_work(serve, store, host):
    assert get(serve(store), Host=host).status_code == 200


def test_nothing_is_told_without_the_secret(serve, store):
    record(store, [row(0, "lint")])
    url, other = serve(store), serve(store)
    root, secret = url[:-1].rsplit("/", 1)
    for wrong in ("", "/", f"/{secret[:-1]}", "/" + other.split("/")[-2], "/%C3%A9"):
        assert {get(f"{root}{wrong}/{view}").status_code for view in VIEWS} == {403}
    assert get(url[:-1]).headers["Location"] == f"/{secret}/"


def test_the_secret_is_not_on_the_browsers_command_line(monkeypatch, capsys):
    seen = []

    def launch(address):
        file = Path(httpx.URL(address).path)
        seen.extend([address, file.read_text(), file.parent.stat().st_mode & 0o077])
        raise KeyboardInterrupt

    monkeypatch.setattr(click, "launch", launch)
    with pytest.raises(SystemExit, match="0"):
        main(["dashboard", "--port", "0", "--open"])
    url = capsys.readouterr().out.split()[2]
    address, content, others_may = seen
    assert url.split("/")[-2] not in address and url in content and not others_may


def test_it_only_reads(serve, store):
    generate_history(store, calls=300)
    writes = []
    hooks = {
        f"before_{method}": lambda *args: writes.append(args) for method in ("put_blob", "delete_blobs", "acquire")
    }
    url = serve(Meddled(store, **hooks))
    assert {get(url + view).status_code for view in VIEWS} == {200}
    assert {get(url + "api/overview", method).status_code for method in ("POST", "PUT", "PATCH", "DELETE")} == {405}
    assert writes == []


def test_bad_requests_and_a_failing_store_are_answered_with_the_cause(serve, store):
    def fail(*_):
        raise ag.StoreError("no connection")

    record(store, [row(0)])
    url = serve(store)
    statuses = {"static/app.js": 404, "api/x": 404, "api/run?name=x": 404, "api/task?name=x": 404}
    statuses |= {"api/overview?period=x": 400, "api/runs?state=x": 400, 'api/task?name="': 400}
    assert {path: get(url + path).status_code for path in statuses} == statuses
    broken = get(serve(Meddled(store, before_blob_keys=fail)) + "api/overview")
    assert (broken.status_code, broken.json()) == (503, {"error": "no connection"})


def test_the_command_serves_on_loopback_creates_no_store_and_stops_on_ctrl_c():
    command = [sys.executable, "-m", "agentguard", "dashboard", "--port", "0"]
    default_signals = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=default_signals) as process:
        try:
            url = process.stdout.readline().split()[2]
            assert url.startswith("http://127.0.0.1:")
            assert get(url + "api/overview").json()["attempts"] == 0
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert not list(Path().iterdir())


def test_a_port_in_use_is_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="2"):
        main(["dashboard", "--port", str(taken.getsockname()[1])])
    assert "is in use" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["dashboard"], ["report", "--out", "report.html"]])
def test_without_the_extra_the_error_names_it(arguments, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "'dashboard' extra" in capsys.readouterr().err
