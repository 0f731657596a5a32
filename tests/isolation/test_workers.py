import asyncio
import ctypes
import functools
import importlib.util
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import urllib.error
from contextlib import suppress
from pathlib import Path

import anyio
import psutil
import pytest

import agentguard as ag
from agentguard._budgets.handle import scope_of
from agentguard._isolation.worker import pool
from tests.isolation import tools
from tests.isolation.processes import budget_until, is_running, run_script, started_script
from tests.isolation.tools import call, call_async
from tests.support import eventually

pytestmark = pytest.mark.anyio


def until_partial(**options):
    return budget_until(lambda partial: True, **options)


def test_plain_and_async_functions_run_in_one_warm_process(every_loop):
    async def nap():
        await anyio.sleep(0.001)
        return os.getpid()

    async def main():
        return {await tools.pid(), await tools.pid(), await call_async(nap)}

    [pid] = every_loop(main)
    assert pid != os.getpid()


async def test_methods_lambdas_partials_and_variants_work():
    assert await tools.Scaler(3).scale(2) == 12
    assert await ag.step(lambda x, *, y: x + y, isolate="process")(1, y=2) == 3
    assert await ag.step(functools.partial(math.pow, 2), isolate="process")(3) == 8
    assert await tools.double.with_options(isolate="process")(4) == 8


async def test_a_closure_sees_what_its_variables_hold_at_each_call():
    factor, names = 1, ["a"]

    @ag.step(isolate="process")
    def read():
        return factor, names

    assert await read() == (1, ["a"])
    factor = 2
    assert await read() == (2, ["a"])
    names.append("b")
    assert await read() == (2, ["a", "b"])


async def test_more_closures_than_a_worker_remembers():
    assert [await call(lambda n=n: n) for n in range(600)] == list(range(600))
    assert await tools.pid() != os.getpid()


def test_large_values_pass_both_ways(every_loop):
    async def main():
        return await call(bytes.upper, b"ab" * 3_000_000)

    assert every_loop(main) == b"AB" * 3_000_000


def test_a_script_with_no_main_guard_runs_once_and_gets_its_own_classes_back():
    output = run_script("""
        import dataclasses, enum, functools
        print("top")
        UNIT = "m"

        class Level(enum.Enum):
            LOW = 1

        @dataclasses.dataclass(frozen=True)
        class Finding:
            size: int
            level: Level
            def show(self):
                return f"{self.size}{UNIT}"

        class Odd(Exception):
            pass

        @functools.cache
        def same(n):
            return n

        class Ruler:
            @ag.step(idempotent=True, timeout=30)
            def measure(self, n):
                return same(n)

        @ag.step(idempotent=True, breaker=True, fallback=lambda error, n: 0)
        async def factorial(n):
            return n * await factorial(n - 1) if n else await Ruler().measure(1)

        @ag.step(isolate="process")
        async def find(n):
            if n < 0:
                raise Odd(UNIT)
            print("from the worker")
            return Finding(await factorial(n), Level.LOW)

        found = asyncio.run(find(3))
        UNIT = "km"
        print(found == Finding(6, Level.LOW), found.show())
        try:
            asyncio.run(find(-1))
        except Odd as error:
            print(error)
    """)
    assert output.splitlines() == ["top", "from the worker", "True 6km", "km"]


async def test_a_module_that_is_on_no_path_is_found(monkeypatch):
    Path("plugin.py").write_text("class Thing: pass\ndef make(): return Thing()")
    spec = importlib.util.spec_from_file_location("loaded_by_hand", "plugin.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert type(await call(module.make)) is module.Thing


def test_a_module_that_calls_its_isolated_step_on_import_is_told_so():
    Path("eager.py").write_text(
        "import asyncio, agentguard as ag\n@ag.step(isolate='process')\ndef work(): pass\nasyncio.run(work())"
    )
    assert "__main__" in run_script("try:\n    import eager\nexcept RuntimeError as error:\n    print(error)")


async def test_printing_and_reading_cannot_corrupt_the_channel():
    def noisy():
        os.write(1, b"\0" * 10)
        os.write(2, b"\0" * 10)
        return sys.stdin.read()

    assert await call(noisy) == ""


async def test_printing_follows_a_redirection(capfd):
    await call(print, "shown")
    assert capfd.readouterr().out == "shown\n"


async def test_loops_in_several_threads_share_the_workers():
    async def many(start):
        return await asyncio.gather(*(call(abs, -number) for number in range(start, start + 100)))

    results = await asyncio.gather(*(asyncio.to_thread(asyncio.run, many(start)) for start in (0, 100, 200)))
    assert [number for each in results for number in each] == list(range(300))


# Ending


HANGS = {
    "regex": lambda: re.match("(a+)+$", "a" * 60 + "b"),
    "C call that holds the GIL": lambda: ctypes.PyDLL(None).sleep(60),
    "ignores TERM": lambda: time.sleep(60),
}


@pytest.mark.parametrize("hang", HANGS)
def test_a_hang_is_killed_with_its_children_and_scratch_folder(hang, every_loop):
    wait = HANGS[hang]

    def work():
        if hang == "ignores TERM":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        ag.heartbeat(partial=(os.getpid(), child.pid, tempfile.mkdtemp()))
        wait()

    async def main():
        with pytest.raises(ag.BudgetExceeded) as caught, until_partial():
            await call(work)
        return caught.value.partial

    worker, child, folder = every_loop(main)
    assert not psutil.pid_exists(worker)
    assert not is_running(child)
    assert not Path(folder).parent.exists()
    home = Path(folder).parents[1]
    eventually(lambda: not list(home.parent.glob(f"{home.name}*")))


async def test_a_tool_that_swallows_cancellation_is_ended_by_its_timeout():
    async def stubborn():
        while True:
            with suppress(BaseException):
                await asyncio.sleep(60)

    await call_async(asyncio.sleep, 0)
    worker = await tools.pid()
    with pytest.raises(ag.BudgetExceeded) as caught:
        await call_async.with_options(timeout=0.5)(stubborn)
    assert (caught.value.path, caught.value.limit) == ("call_async", 0.5)
    assert not is_running(worker)


async def test_hung_calls_starve_no_other_and_cancelling_one_harms_no_other():
    def hang(name):
        Path(f"{name}.pid").write_text(str(os.getpid()))
        time.sleep(60)

    tasks = [asyncio.create_task(call(hang, name)) for name in range(4)]
    while len(list(Path().glob("*.pid"))) < 4:
        await asyncio.sleep(0.02)
    assert await call(abs, -1) == 1
    tasks[0].cancel()
    await asyncio.wait(tasks[:1])
    assert [is_running(int(Path(f"{name}.pid").read_text())) for name in range(4)] == [False, True, True, True]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_the_number_of_workers_is_bounded(monkeypatch):
    monkeypatch.setattr(pool, "MAX_WORKERS", 2)
    before = {child.pid for child in psutil.Process().children()}
    pids = await asyncio.gather(*(call(lambda: time.sleep(0.05) or os.getpid()) for _ in range(12)))
    assert len(set(pids) - before) <= 2


def test_a_timeout_shorter_than_the_workers_start_succeeds_once_it_is_warm():
    Path("heavy.py").write_text("import time\ntime.sleep(1)\ndef work(): return 'done'")
    output = run_script("""
        import heavy
        work = ag.step(heavy.work, isolate="process", timeout=0.3, idempotent=True, attempts=10, backoff=0.1)
        print(asyncio.run(work()))
    """)
    assert output == "done\n"


def test_starting_a_worker_is_not_idleness():
    Path("heavy.py").write_text("import time\ntime.sleep(1)\ndef work(): return 'done'")
    assert (
        run_script("import heavy\nprint(asyncio.run(ag.step(heavy.work, isolate='process', idle=0.7)()))") == "done\n"
    )


def test_workers_are_gone_when_we_exit():
    output = run_script("""
        import tempfile, threading
        def work():
            threading.Thread(target=time.sleep, args=[600]).start()
            return os.getpid(), tempfile.gettempdir()
        print(*asyncio.run(ag.step(work, isolate="process")()))
    """)
    worker, scratch = output.split()
    assert not is_running(int(worker))
    assert not Path(scratch).parent.exists()


def test_workers_and_scratch_folders_go_when_we_are_killed():
    code = """
        import re, tempfile
        @ag.step(isolate="process")
        def work():
            print(os.getpid(), tempfile.mkstemp()[1])
            re.match("(a+)+$", "a" * 60 + "b")
        asyncio.run(work())
    """
    with started_script(code) as script:
        worker, file = script.stdout.readline().decode().split()
        assert Path(file).exists()
        script.kill()
    eventually(lambda: not is_running(int(worker)) and not Path(file).parent.parent.exists())


async def test_each_call_has_a_scratch_folder_of_its_own():
    def work():
        left = os.listdir(os.environ["TMPDIR"])
        folder = Path(tempfile.mkdtemp())
        (folder / "file").touch()
        folder.chmod(0o500)
        return left, folder.parent, os.environ["TMPDIR"]

    for _ in range(2):
        left, scratch, variable = await call(work)
        assert (left, str(scratch), scratch.exists()) == ([], variable, False)


# Errors


async def test_an_error_keeps_its_type_fields_cause_and_traceback():
    def refuse():
        raise tools.Refused(403, why="no") from ConnectionResetError()

    with pytest.raises(tools.Refused) as caught:
        await call(refuse)
    assert (str(caught.value), caught.value.code) == ("403: no", 403)
    assert 'raise tools.Refused(403, why="no") from' in "".join(traceback.format_exception(caught.value))
    assert type(caught.value.__cause__) is ConnectionResetError


async def test_built_in_errors_keep_their_fields():
    with pytest.raises(FileNotFoundError) as missing:
        await call(open, "absent")
    with pytest.raises(SyntaxError) as broken:
        await call(compile, "\n(", "x.py", "exec")
    assert (missing.value.filename, broken.value.lineno) == ("absent", 2)


async def test_an_http_error_that_holds_its_connection_keeps_its_class_and_is_retried(events):
    def fetch():
        with open(os.devnull, "rb") as connection:
            raise urllib.error.HTTPError("http://127.0.0.1", 503, "Busy", {"Retry-After": "0"}, connection)

    with pytest.raises(urllib.error.HTTPError, match="503: Busy") as caught:
        await ag.step(fetch, isolate="process", idempotent=True, attempts=2, backoff=0)()
    assert (caught.value.code, caught.value.headers["Retry-After"]) == (503, "0")
    assert [type(event) for event in events].count(ag.events.Retry) == 1


async def test_what_cannot_be_pickled_is_named_and_the_worker_lives_on():
    lock = threading.Lock()

    def fail():
        raise ValueError(threading.Lock())

    worker = await tools.pid()
    for step, args, culprit in [
        (call, [print, lock], "an argument of step 'call'"),
        (ag.step(lambda: lock, isolate="process"), [], "a variable that it uses"),
        (call, [lambda: threading.Lock()], "the result of step 'call'"),
        (call, [fail], "the ValueError that step 'call' raised"),
        (call, [lambda: ag.heartbeat(partial=threading.Lock())], "a partial result"),
        (call, [lambda: ag.cleanup(print, threading.Lock())], "a clean-up callback"),
    ]:
        with pytest.raises(TypeError, match=f"{culprit}.*lock"):
            await step(*args)
    assert await tools.pid() == worker


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os._exit(7), "code 7"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: sys.exit(3), r"SystemExit\(3\)"),
        (lambda: os._exit(7) if os.fork() else time.sleep(600), "code 7"),
    ],
)
async def test_a_dead_worker_is_a_clear_error(die, message):
    with pytest.raises(ag.WorkerDied, match=message):
        await call(die)
    assert await call(abs, -1) == 1


async def test_a_worker_that_died_while_idle_is_replaced():
    worker = await tools.pid()
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not is_running(worker))
    await asyncio.sleep(0.1)
    assert await tools.pid() != worker


# Carried in


async def test_the_deadline_and_path_are_carried_and_none_goes_stale():
    with ag.budget(5000, name="audit"):
        left, path = await call(lambda: (ag.remaining(), ag.budgets.current_budget().path))
    assert 4900 < left < 5000
    assert path == "audit/call"
    assert await call(ag.remaining) == math.inf


def test_the_carried_deadline_surfaces_as_the_real_budgets_expiry(every_loop):
    def spin():
        while True:
            ag.check()

    async def main():
        await tools.pid()
        with ag.budget(0.3, optional=True) as scope:
            await call(spin)
        return "timeout" if scope.timings.cut else "ok"

    assert every_loop(main) == "timeout"


async def test_a_budget_inside_the_worker_keeps_its_own_name():
    async def work():
        with ag.budget(0.01, name="inner"):
            await asyncio.sleep(60)

    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(60, optional=True):
        await call_async(work)
    assert caught.value.path == "call_async/inner"


async def test_an_extension_is_followed():
    def work():
        ag.heartbeat()
        while ag.remaining() < 100:
            time.sleep(0.01)
        return ag.remaining()

    with scope_of(ag.budget(60, idle=60)) as scope:
        scope.on_beat = lambda *_: scope.reschedule(5000)
        assert await call(work) > 4900


async def test_cwd_environment_and_path_follow_the_parent_and_not_the_last_call(monkeypatch, tmp_path):
    def meddle():
        os.environ["LEFT_OVER"] = "1"
        os.chdir("/")

    monkeypatch.setenv("DROPPED", "1")
    await call(meddle)
    assert await call(lambda: (os.getenv("LEFT_OVER"), os.getcwd())) == (None, str(tmp_path))
    monkeypatch.delenv("DROPPED")
    monkeypatch.setenv("ADDED", "é")
    monkeypatch.syspath_prepend("lib")
    assert await call(lambda: (os.getenv("DROPPED"), os.getenv("ADDED"), sys.path[0])) == (None, "é", "lib")


async def test_the_trace_is_carried():
    from opentelemetry.sdk.trace import TracerProvider

    def trace_id():
        from opentelemetry import trace

        return trace.get_current_span().get_span_context().trace_id

    with TracerProvider().get_tracer("test").start_as_current_span("outer") as span:
        assert await call(trace_id) == span.get_span_context().trace_id
    assert await call(trace_id) == 0


async def test_a_retry_gets_the_same_key_and_the_last_partial():
    @ag.step(isolate="process", idempotent=True, backoff=0)
    async def work():
        if earlier := ag.last_partial():
            return earlier, ag.idempotency_key()
        ag.heartbeat(partial=ag.idempotency_key())
        await ag.run_process(["echo", "not a last partial"])
        raise ConnectionError

    first, second = await work()
    assert first == second


# Carried out


@pytest.mark.parametrize("padding", [0, 200_000])
async def test_a_tight_loop_of_beats_does_not_flood_and_the_last_arrives(padding):
    beats = 5000

    def work():
        for done in range(1, beats + 1):
            ag.heartbeat(done, beats, partial=(done, bytes(padding)))
        (time.sleep if padding else ctypes.PyDLL(None).sleep)(60)

    seen = []
    with pytest.raises(ag.BudgetExceeded), budget_until(lambda partial: seen.append(0) or partial[0] == beats) as scope:
        await call(work)
    assert scope.partial[0] == beats
    assert scope.elapsed < 60
    assert len(seen) < 10 + scope.elapsed * 400


async def test_the_last_partial_survives_a_crash():
    def work():
        for done in range(100):
            ag.heartbeat(partial=done)
        os._exit(1)

    with pytest.raises(ag.WorkerDied), scope_of(ag.budget()) as scope:
        await call(work)
    assert scope.partial == 99


async def test_beats_keep_an_idle_limit_away_until_they_stop():
    def work():
        for done in range(6):
            ag.heartbeat(done, 6, partial=done)
            time.sleep(0.25)
        time.sleep(60)

    with pytest.raises(ag.BudgetExceeded) as caught:
        await call.with_options(idle=1)(work)
    assert (caught.value.reason, caught.value.partial) == ("idle", 5)


async def test_cleanups_run_in_the_parent_when_the_worker_is_killed():
    def work():
        ag.cleanup(lambda name: Path(name).write_text(str(os.getpid())), "cleaned")
        ag.heartbeat(partial=1)
        time.sleep(60)

    with until_partial(optional=True):
        await call(work)
    assert Path("cleaned").read_text() == str(os.getpid())


async def test_degradation_inside_makes_the_result_provisional_and_is_an_event():
    @ag.step(isolate="process", idempotent=True)
    async def work():
        with ag.budget(0.01, name="extra", optional=True):
            await asyncio.sleep(60)
        return os.urandom(8)

    results, events = set(), []
    with ag.subscribe(events.append):
        for _ in range(2):
            async with ag.resumable("run"):
                results.add(await work())
    assert len(results) == 2
    assert [event.path for event in events if event.kind == "degraded"] == ["work/extra"] * 2


async def test_an_effect_inside_is_not_retried_and_is_refused_in_a_run():
    @ag.step
    async def pay():
        with open("payments", "a") as file:
            file.write("x")

    @ag.step(isolate="process", idempotent=True, backoff=0)
    async def work():
        await pay()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await work()
    with pytest.raises(ag.CheckpointError, match="isolated"):
        async with ag.resumable("run"):
            await work()
    assert Path("payments").read_text() == "x"


async def test_an_effect_that_never_reached_a_worker_is_not_left_unknown():
    send = call.with_options(key=lambda *args: "once")
    with pytest.raises(TypeError):
        async with ag.resumable("run"):
            await send(str, threading.Lock())
    async with ag.resumable("run"):
        assert await send(str, 1) == "1"


async def test_an_isolated_step_may_call_another():
    async def work():
        return os.getpid(), await tools.pid()

    pids = await call_async(work)
    assert len({os.getpid(), *pids}) == 3
    assert await call_async(work) == pids


async def test_a_folder_that_a_module_makes_on_import_outlasts_the_call(monkeypatch):
    Path("caching.py").write_text(
        "import os, tempfile\nCACHE = tempfile.mkdtemp()\ndef has_cache(): return os.path.isdir(CACHE)"
    )
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    await tools.pid()
    step = ag.step(importlib.import_module("caching").has_cache, isolate="process")
    assert [await step(), await step()] == [True, True]


def test_the_virtual_clock_waits_for_a_worker():
    async def main():
        with ag.budget(60):
            return await call(lambda: time.sleep(0.1) or "done")

    assert ag.testing.run(main) == "done"
