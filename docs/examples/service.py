"""A small scan service on Celery: submit, progress, approval, cancel, a killed worker and a shared limit.

With no arguments it starts a Redis and two workers, and shows all of these. It needs `redis-server` and the `celery`
and `redis` extras. To drive it yourself, set SERVICE_REDIS to the URL of a Redis that has `appendonly yes`:

    python service.py worker
    python service.py submit example.org 20
    python service.py status
    python service.py approve example.org
    python service.py cancel example.org
    python service.py recover
"""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import redis
from celery import Celery

import agentguard as ag
from agentguard.scheduling import Pool
from agentguard_celery import Guard


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


PORT = free_port()
URL = os.environ.get("SERVICE_REDIS", f"redis://127.0.0.1:{PORT}/0")

app = Celery("service", broker=URL, backend=URL)
guard = Guard(app, store=URL)
browsers = Pool(3, name="browsers", store=URL)  # Three in all, however many workers there are.


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # One write, so that the lines of two processes do not mix.


# What the workers do.


@ag.step(pool=browsers, tenant=lambda url: url.split("/")[0], timeout=30, idempotent=True)
async def check(url: str) -> int:
    say(f"  worker {os.getpid()} opens {url}")
    try:
        await asyncio.sleep(0.15)  # A real service would load the page.
        return len(url) % 3
    finally:
        say(f"  worker {os.getpid()} closes {url}")


@ag.step  # Not idempotent, so it never runs twice.
async def publish(site: str, problems: int) -> None:
    say(f"  worker {os.getpid()} publishes {site}: {problems} problems")


@guard.task(name="audit")
async def audit(site: str, pages: int) -> None:
    ag.runs.note("job", [site, pages])
    with ag.budget(600):
        found = await ag.scan(check, [f"{site}/{page}" for page in range(pages)])
    if await ag.wait_for("approval", park=True):  # Parked, the task holds no worker.
        await publish(site, sum(problems for _, problems in found.done))


# What a web handler or a shell does. The run of a task is named "celery-" and the task's id.


def submit(site: str, pages: int | str) -> None:
    audit.apply_async([site, int(pages)], task_id=site)


def approve(site: str) -> None:
    ag.runs.signal(f"celery-{site}", "approval", True, store=URL)


def cancel(site: str) -> None:
    ag.runs.cancel(f"celery-{site}", store=URL)


def status() -> None:
    for entry in sorted(ag.runs.list_runs(store=URL), key=lambda entry: entry.run_id):
        run = ag.runs.inspect_run(entry.run_id, store=URL)
        progress = f", {run.progress.done:g} of {run.progress.total:g} pages" if run.progress else ""
        say(f"{run.id}: {run.state}{progress}")


def recover() -> None:
    """Redis would return a killed worker's tasks too, but only after an hour."""
    for entry in ag.runs.list_runs(state="interrupted", store=URL):
        submit(*ag.runs.inspect_run(entry.run_id, store=URL).notes["job"])


def worker() -> None:
    quiet = ["--loglevel=critical", "--without-mingle", "--without-gossip", f"--hostname=worker-{os.getpid()}"]
    app.conf.update(worker_prefetch_multiplier=1, worker_redirect_stdouts=False)
    app.start(["--quiet", "worker", "--pool=threads", "--concurrency=1", *quiet])


# The demonstration.


@contextmanager
def running(*command: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, env={**os.environ, "SERVICE_REDIS": URL}) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition: Callable[[], object]) -> None:
    with ag.budget(120):
        while True:
            with suppress(ag.CheckpointError, redis.ConnectionError):  # The run, or Redis, is not there yet.
                if condition():
                    return
            ag.check()
            time.sleep(0.05)


def look(site: str) -> ag.runs.RunInfo:
    return ag.runs.inspect_run(f"celery-{site}", store=URL)


def has_begun(site: str) -> bool:
    progress = look(site).progress
    return progress is not None and progress.done > 0


def demonstrate() -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        if "SERVICE_REDIS" not in os.environ:
            options = f"--bind 127.0.0.1 --port {PORT} --appendonly yes --logfile log".split()
            processes.enter_context(running("redis-server", "--dir", folder, *options))
        wait_until(redis.Redis.from_url(URL).ping)
        workers = [processes.enter_context(running(sys.executable, __file__, "worker")) for _ in range(2)]

        say("Submit two audits. Their workers share three browsers.")
        submit("big.example", 10_000)
        wait_until(lambda: has_begun("big.example"))
        submit("small.example", 30)
        wait_until(lambda: has_begun("small.example"))
        status()

        doomed = next(each for each in workers if str(each.pid) in str(look("small.example").owner).split())
        say(f"Kill worker {doomed.pid}, which has the small audit.")
        doomed.kill()
        wait_until(lambda: look("small.example").state == "interrupted")
        status()

        say("Cancel the big audit, and have the other worker go on with the small one.")
        cancel("big.example")
        recover()
        wait_until(lambda: look("small.example").state == "waiting")
        status()

        say("Approve it.")
        approve("small.example")
        wait_until(lambda: look("small.example").finished)
        status()


if __name__ == "__main__":
    commands: list[Callable[..., None]] = [demonstrate, worker, submit, status, approve, cancel, recover]
    name, *arguments = sys.argv[1:] or ["demonstrate"]
    if (command := {each.__name__: each for each in commands}.get(name)) is None:
        sys.exit(__doc__)
    command(*arguments)
