"""What history costs with many rows: recording, reading, importing, exporting, and opening the dashboard.

python -m benchmarks.history [--rows N] [--shared PATH]

With --shared, the imported file repeats a real set of durations. Each figure comes from a process of its own.
"""

import argparse
import csv
import gzip
import itertools
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path
from subprocess import PIPE, Popen

from agentguard.prediction.history import HistoryRow, history_for, import_file
from agentguard.stores import open_store

START = 1_770_000_000
SECONDS = 60 * 86_400


@contextmanager
def timed(label: str, rows: int = 0) -> Iterator[None]:
    import resource

    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    each = f"  {cpu / rows * 1e6:.2f} µs CPU a row" if rows else ""
    print(f"{label:<42}{wall:7.2f} s {cpu:7.2f} s CPU {peak:5} MiB peak{each}", flush=True)


def record(url: str, rows: int) -> None:
    """Rows with every column in use, as learned limits in pools write them."""
    chance = random.Random(0)
    samples = []
    for number in range(4999):
        median, hung = chance.lognormvariate(0, 1), chance.random() < 0.02
        row = HistoryRow(0, f"task{number % 40}", median * chance.lognormvariate(0, 0.3), tenant=f"t{number % 7}")
        row = row._replace(size=number, limit=4 * median, stage=f"audit/stage{number % 5}", run_id=f"run{number // 99}")
        row = row._replace(load=chance.random(), p50=median, p95=2 * median, source="model", pool=f"pool{number % 2}")
        row = row._replace(attempt=2 if chance.random() < 0.02 else 1, waited=chance.random())
        samples.append((row._replace(outcome="timeout", cause="limit", action="retry") if hung else row)[1:])
    history = history_for(open_store(url))
    with timed("make, add and write rows", rows):
        for number, fields in zip(range(rows), itertools.cycle(samples)):
            history.add(HistoryRow(START + number * SECONDS / rows, *fields))
        assert history.flush()
    history, row = history_for(open_store("memory://")), HistoryRow(0, *samples[0])
    began = time.thread_time()
    for _ in range(5000):
        history.add(row)
    print(f"{'add() alone':<42}{(time.thread_time() - began) / 5000 * 1e6:7.2f} µs")


def read(url: str, rows: int) -> None:
    history = history_for(open_store(url))
    with timed("recent(20,000)"):
        _, follower = history.follow(recent=20_000)
    with timed("1,000 polls that find nothing"):
        for _ in range(1000):
            follower.poll()
    from agentguard.prediction.history import Table

    assert len(Table.load(history.store)) == rows, "rows were dropped"


def views(url: str) -> None:
    from agentguard_dashboard.board import Board

    board = Board(open_store(url))
    with timed("dashboard: read history, first overview"):
        worst = board.view("overview")["tasks"][0]["task"]
    with timed("dashboard: one task"):
        board.view("task", name=worst)
    with timed("dashboard: another period"):
        board.view("overview", period="7d")


def command(label: str, *arguments: str) -> None:
    from agentguard._cli import root

    with timed(label), tempfile.TemporaryFile("w") as out, redirect_stdout(out):
        root.main(arguments, standalone_mode=False)


def write_file(path: Path, rows: int, shared: Path | None) -> None:
    chance = random.Random(0)
    samples = [{"task": f"task{n % 40}", "tenant": f"t{n % 7}", "size": str(n), "duration_s": "3"} for n in range(9999)]
    if shared:
        with gzip.open(shared / "durations" / "agent_tool_calls.csv.gz", "rt", encoding="utf-8", newline="") as file:
            samples = list(csv.DictReader(file))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list({"started_at": "", **samples[0]}))
        writer.writeheader()
        for number, sample in zip(range(rows), itertools.cycle(samples)):
            started = datetime.fromtimestamp(START + number * SECONDS / rows, UTC).isoformat(timespec="milliseconds")
            seconds = float(sample["duration_s"]) * chance.lognormvariate(0, 0.2)
            writer.writerow(sample | {"started_at": started, "duration_s": f"{seconds:.3f}"})


def write_formats(folder: Path, rows: int) -> Iterator[Path]:
    """The same runs in each of the other formats."""
    chance = random.Random(0)
    runs = [(n, f"task{n % 40}", START + n * SECONDS / rows, chance.lognormvariate(0, 1)) for n in range(rows)]

    def otlp(n: int, task: str, at: float, took: float) -> str:
        times = {"startTimeUnixNano": str(int(at * 1e9)), "endTimeUnixNano": str(int((at + took) * 1e9))}
        return json.dumps(
            {"resourceSpans": [{"scopeSpans": [{"spans": [{"spanId": f"{n:x}", "name": task, **times}]}]}]}
        )

    def spans(start: str, *keys: str) -> list[dict[str, object]]:
        return [
            dict(zip(keys, ("t", f"{n:x}", task), strict=True)) | {start: int(at * 1e6), "duration": int(took * 1e6)}
            for n, task, at, took in runs
        ]

    def local(at: float) -> str:
        return f"{datetime.fromtimestamp(at, UTC):%d.%m.%Y %H:%M:%S}"

    files = {
        "German CSV": [
            "started_at;task;duration_s",
            *(f"{local(at)};{t};{str(round(s, 3)).replace('.', ',')}" for _, t, at, s in runs),
        ],
        "US CSV": [
            "started_at,task,duration_s",
            *(f"{datetime.fromtimestamp(at, UTC):%m/%d/%Y %I:%M:%S %p},{t},{s:.3f}" for _, t, at, s in runs),
        ],
        "JMeter": [
            "timeStamp,elapsed,label,success",
            *(f"{at * 1e3:.0f},{s * 1e3:.0f},{t},true" for _, t, at, s in runs),
        ],
        "job log": [
            "Seq\tStarttime\tJobRuntime\tExitval\tSignal\tCommand",
            *(f"{n}\t{at:.3f}\t{s:10.3f}\t0\t0\t{t} {n}" for n, t, at, s in runs),
        ],
        "JUnit": [
            '<testsuite timestamp="2026-02-02T00:00:00">',
            *(f'<testcase name="{t}" time="{s:.3f}"/>' for _, t, _, s in runs),
            "</testsuite>",
        ],
        "Zipkin": [json.dumps(spans("timestamp", "traceId", "id", "name"))],
        "Jaeger": [json.dumps({"spans": spans("startTime", "traceID", "spanID", "operationName")})],
        "OTLP lines": [otlp(*run) for run in runs],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines), encoding="utf-8")
        yield folder / name


def time_formats(folder: Path, rows: int) -> None:
    for path in write_formats(folder, rows):
        with timed(f"import {path.name}, {rows:,} rows", rows):
            assert import_file(open_store(f"sqlite:///{path}-{rows}.db"), path).added == rows


def browse(url: str, chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    serve = [sys.executable, "-m", "agentguard", "dashboard", "--port", "0", "--store", url]
    with Popen(serve, stdout=PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            address = server.stdout.readline().split()[2]
            browser = playwright.chromium.launch(executable_path=chromium)
            marks = []
            for _ in range(5):
                page = browser.new_page()  # with an empty cache
                page.goto(address, wait_until="commit")
                page.wait_for_selector("main[aria-busy=false]")
                marks.append(
                    [page.evaluate(f"performance.getEntriesByName('{n}')[0].startTime") for n in ("text", "charts")]
                )
                page.close()
            text, charts = (statistics.median(column) / 1000 for column in zip(*marks, strict=True))
            print(f"{'page in Chromium, median of 5':<42}{text:7.2f} s to figures and tables, {charts:.2f} s to charts")
        finally:
            server.terminate()


def apart(function: Callable[..., None], *arguments: object) -> None:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--shared", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        recorded, imported = (f"sqlite:///{folder}/{name}.db" for name in ("recorded", "imported"))
        file = Path(folder, "runs.csv")
        print(f"{options.rows:,} rows, SQLite", flush=True)
        apart(record, recorded, options.rows)
        apart(read, recorded, options.rows)
        apart(views, recorded)
        apart(command, "report", "report", "--out", f"{folder}/report.html", "--store", recorded)
        if chromium := shutil.which("chromium"):
            browse(recorded, chromium)
        write_file(file, options.rows, options.shared)
        for label in ("history import", "history import, again"):
            apart(command, label, "history", "import", str(file), "--store", imported)
        apart(command, "history show", "history", "show", "--store", imported)
        apart(command, "history export", "history", "export", f"{folder}/out.csv", "--store", imported)
        apart(command, "history export, every column", "history", "export", f"{folder}/all.csv", "--store", recorded)
        apart(
            command, "history import, every column", "history", "import", f"{folder}/all.csv", "--store", f"{imported}2"
        )
        for rows in (options.rows // 1000, options.rows // 10):
            apart(time_formats, Path(folder), max(rows, 1000))


if __name__ == "__main__":
    main()
