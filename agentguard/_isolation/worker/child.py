"""A worker's side of an isolated call. The parent's is parent.py."""

import asyncio
import contextvars
import importlib.machinery
import importlib.util
import inspect
import os
import pickle
import queue
import sys
import tempfile
import threading
import traceback
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from agentguard._base.errors import BudgetExceeded, WorkerDied, leaves
from agentguard._base.logs import log
from agentguard._budgets.context import CallContext, Cleanup
from agentguard._budgets.meters import worker_meter
from agentguard._budgets.scope import Scope, internal_scope
from agentguard._isolation.process.environment import Scratch, Variables, environment, lasting_folder, make_home
from agentguard._isolation.worker import definitions, pickling
from agentguard._isolation.worker.channel import Message, Surroundings, pack, read_messages
from agentguard._isolation.worker.definitions import Homebound
from agentguard._isolation.worker.heartbeats import Beats
from agentguard._runtime.process import on_fork, start_thread
from agentguard._telemetry.events import Event, subscribe
from agentguard._telemetry.spans import continue_trace

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_TEMPORARY = ("TMP", "TEMP", "TMPDIR") if sys.platform == "win32" else ("TMPDIR",)


class _Parent:
    """The worker's link to its parent. Safe from any thread."""

    def __init__(self, notices: int, replies: int) -> None:
        self._replies = replies
        self._sending, self._asking, self._moving = threading.Lock(), threading.Lock(), threading.Lock()
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._moved = (0, 0.0)
        self._root: Scope | None = None
        self.number = 0
        start_thread("parent", self._listen, notices)

    def send(self, *message: object) -> None:
        data = memoryview(pack(*message))
        with self._sending:
            while data:
                data = data[os.write(self._replies, data) :]

    def ask(self, number: int, *question: object) -> Any:
        with self._asking:
            self.send("ask", number, *question)
            needs, pickled = self._answers.get()
        definitions.receive(needs, forget_others=False)
        answer, error = self.load(pickled)
        if error is not None:
            raise error
        return answer

    def load(self, pickled: bytes) -> Any:
        while True:
            try:
                return pickle.loads(pickled)
            except ModuleNotFoundError as error:
                # The parent may have loaded it from a file that is on no path, as test runners and plugin hosts do.
                name = error.name
                if not name or name in sys.modules or not (place := self.ask(0, "module", name)):
                    raise
            _import_from(name, *place)

    def follow(self, number: int, root: Scope) -> None:
        """Keep ``root`` in step with the deadline of call ``number``."""
        self._root, self.number = root, number
        if root.reschedulable:
            self._move()

    def _move(self) -> None:
        with self._moving:
            number, deadline = self._moved
            if number == self.number and self._root is not None and self._root.started is not None:
                self._root.reschedule(deadline - self._root.started)

    def _listen(self, notices: int) -> None:
        for kind, *content in read_messages(open(notices, "rb", closefd=False)):  # noqa: SIM115
            if kind == "answer":
                self._answers.put(tuple(content))
            else:
                self._moved = content[0], content[1]
                self._move()

    def forward(self, event: Event) -> None:
        with suppress(Exception):
            self.send("event", self.number, Homebound().dumps(event))


def _import_from(name: str, file: str | None, folders: list[str]) -> None:
    spec = (
        importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders or None) if file else None
    )
    if spec is None:
        spec = importlib.machinery.ModuleSpec(name, None)
        spec.submodule_search_locations = folders
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if spec.loader is not None:
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


class _CallInParent(CallContext):
    """Stands for the step's call, which lives in the parent."""

    def __init__(self, parent: _Parent, number: int, beats: Beats) -> None:
        self._parent, self._number, self._beats = parent, number, beats

    @property
    def provisional(self) -> bool:
        return False

    @provisional.setter
    def provisional(self, value: bool) -> None:
        # Set by degrade(), here or on the call of a step inside.
        self._parent.send("degrade", self._number)

    @property
    def last_partial(self) -> Any:
        return self._parent.ask(self._number, "last_partial")

    def offer(self, partial: object) -> None:
        self._beats.offer(partial)

    def add_cleanup(self, cleanup: Cleanup) -> None:
        self._parent.send("cleanup", self._number, pickling.dumps(tuple(cleanup), "a clean-up callback", Homebound))

    def idempotency_key(self) -> str:
        self.key = self.key or self._parent.ask(self._number, "idempotency_key")
        return self.key

    def note_effect(self, *args: object) -> None:
        self._parent.ask(self._number, "note_effect", *args)


class _Server:
    def __init__(self, parent: _Parent) -> None:
        self._parent = parent
        self._surroundings: Surroundings
        self._variables: Variables = {}
        self._scratch = Scratch()
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve(
        self,
        changed: Surroundings | None,
        needs: list[tuple[int, bytes]],
        forget: bool,
        pickled: bytes,
        terms: Message | None,
    ) -> None:
        definitions.receive(needs, forget_others=forget)
        if changed is not None:
            self._surroundings, self._variables = changed, {}
        if terms is not None:
            self._parent.send(*contextvars.Context().run(self._call, pickled, *terms))
            return
        # A failure recurs in the call itself, which reports it.
        with suppress(Exception):
            self._settle_in(lasting_folder())  # What a module makes as it is imported must last.
            self._load(pickled)
        self._parent.send("ready", 0)

    def _settle_in(self, temporary: str) -> None:
        """Take on the parent's surroundings, and undo what the last call did to them."""
        cwd, variables, sys.path[:], sys.argv[:] = self._surroundings
        os.chdir(cwd)
        if environment() != self._variables:
            wanted = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
            for name in os.environ.keys() - wanted.keys():
                del os.environ[name]
            os.environ.update(wanted)
        elif tempfile.tempdir == temporary:
            return
        tempfile.tempdir = temporary
        for name in _TEMPORARY:
            os.environ[name] = temporary
        self._variables = environment()

    def _load(self, pickled: bytes) -> Any:
        pickling.loading = True
        try:
            return self._parent.load(pickled)
        finally:
            pickling.loading = False

    def _call(
        self,
        pickled: bytes,
        number: int,
        deadline: float,
        reschedulable: bool,
        path: str,
        trace: dict[str, str],
        on_trio: bool,
    ) -> Message:
        # Entered outside any loop, so it only informs: it is the parent that ends the call.
        root = internal_scope(path or None, reschedulable=reschedulable)
        beats = Beats(root, lasting_folder(), lambda: self._parent.send("beat", number))
        root.meter = worker_meter(lambda *question: self._parent.ask(number, "spend", *question))
        root.on_beat = beats.beat
        root.call = _CallInParent(self._parent, number, beats)
        answer = b""
        try:
            self._settle_in(self._scratch.open())
            function, args, kwargs = self._load(pickled)
            root.seconds = deadline - root.now()
            with continue_trace(trace), root:
                self._parent.follow(number, root)
                result = function(*args, **kwargs)
                if type(result) not in _PLAIN and inspect.isawaitable(result):
                    result = self._await(result, on_trio)
            answer = _pickle_result(result, path)
            return "result", number, answer, "", root.tally
        except BaseException as error:
            if all(isinstance(leaf, BudgetExceeded) and leaf.token is root.identity for leaf in leaves(error)):
                return "expired", number
            return "error", number, _pickle_error(error, path), _format(error), root.tally
        finally:
            beats.close()
            self._scratch.close(answer)

    def _await(self, awaitable: Awaitable[object], on_trio: bool) -> object:
        async def wait() -> object:
            return await awaitable

        if on_trio:
            return importlib.import_module("trio").run(wait)
        # One loop for all calls, since clients that a module keeps are tied to the loop they were first used on.
        loop = self._loop = self._loop or asyncio.new_event_loop()
        try:
            return loop.run_until_complete(wait())
        finally:
            if left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(left))


def _format(error: BaseException) -> str:
    ours = error.__traceback__
    return "\n" + "".join(traceback.format_exception(type(error), error, ours and ours.tb_next)).rstrip()


def _pickle_result(result: object, path: str) -> bytes:
    if type(result) in _PLAIN:
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    return pickling.dumps(result, f"the result of step {path!r}", Homebound)


def _pickle_error(error: BaseException, path: str) -> bytes:
    if not isinstance(error, Exception):
        # In the parent it would end the program, or pass for a cancellation.
        error = WorkerDied(f"step {path!r} ended with {error!r} in its process")
    with suppress(Exception):
        return Homebound().dumps((error, error.__cause__))
    try:
        return Homebound().dumps((error, None))
    except Exception as failure:
        from agentguard._codec.errors.saved import Portable

        if (portable := Portable(error)).has_status:  # It holds its connection, and its status decides on a retry.
            return pickle.dumps((portable, None))
        return pickle.dumps(
            (pickling.unsendable(f"the {type(error).__name__} that step {path!r} raised", failure), None)
        )


def main() -> None:
    notices, replies = map(int, sys.argv[1:3])
    if sys.platform == "win32":
        import msvcrt

        notices, replies = (msvcrt.open_osfhandle(handle, 0) for handle in (notices, replies))
    make_home(sys.argv[3])
    calls = os.dup(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)

    def let_go() -> None:
        # A fork that kept the pipes would hide our death from the parent.
        for fd in (calls, notices, replies):
            os.dup2(nothing, fd, inheritable=False)

    on_fork(in_child=let_go)
    os.set_inheritable(notices, False)
    os.set_inheritable(replies, False)

    parent = _Parent(notices, replies)
    subscribe(parent.forward)
    # The parent logs the events that it is forwarded.
    log.addFilter(lambda record: not any(isinstance(a, Event) for a in record.args or ()))
    server = _Server(parent)
    with suppress(BrokenPipeError), open(calls, "rb") as pipe:
        for message in read_messages(pipe):
            server.serve(*message)
