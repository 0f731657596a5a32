"""One go at a scan, from taking its run to the summary."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from agentguard._budgets.api import budget, heartbeat, remaining
from agentguard._budgets.timings import show
from agentguard._cli.scan.earlier import NOTE, Earlier
from agentguard._cli.scan.inputs import OwnFiles
from agentguard._cli.scan.items import Batch, Feed, label_of
from agentguard._cli.scan.outputs import OutputFiles, remove_orphans
from agentguard._cli.scan.printing import ERR, OUT, Printer, tag_of, tagged
from agentguard._cli.scan.report import ScanReport
from agentguard._cli.scan.runner import Rules, Runner, Task
from agentguard._isolation.threads import run_in_thread
from agentguard._runs.context import note
from agentguard._runs.run import resumable
from agentguard._runtime.loop import running_loop
from agentguard._steps.scan import ScanResult, scan
from agentguard._stores.protocol import Store


@dataclass(frozen=True, slots=True)
class Manner:
    """How the scan as a whole goes, and how it prints."""

    jobs: int = 1
    budget: float | None = None
    halt: bool = False
    tag: bool = False
    unordered: bool = False
    as_json: bool = False
    batched: bool = False
    named: bool = False
    """Whether the run has an ``--id``, and so replays once it is finished."""
    store_option: str | None = None


class _LeftUnfinished(Exception):
    """Passes through the run's block, which would count a scan that we stopped ourselves as finished."""


class Session:
    def __init__(
        self, store: Store, earlier: Earlier, rules: Rules, manner: Manner, own: OwnFiles, batches: Iterable[Batch]
    ) -> None:
        self._store, self._earlier, self._rules, self._manner, self._own = store, earlier, rules, manner, own
        self._feed = Feed(batches)
        self._tasks: dict[int, Task] = {}
        """By the id of their batch, which is an object of its own even where two are equal."""
        self._unprinted: dict[int, Task | None] = {}
        self._next_to_print = self._items_ended = 0
        self._halted = self.has_begun = False
        self._scope = budget(manner.budget, name="scan", optional=True)

    async def run(self) -> ScanReport:
        earlier, loop = self._earlier, running_loop()
        with ExitStack() as stack, suppress(_LeftUnfinished):
            self._files = OutputFiles(self._store, earlier.run_id, stack)
            self._printer = Printer(on_error=lambda: loop.call_soon(self._feed.stop))
            stack.callback(self._printer.close, patience=1)
            self._runner = Runner(self._rules, earlier, self._files, self._own, self._printer.say)
            async with resumable(earlier.run_id, store=self._store, fresh=earlier.fresh):
                self.has_begun = True
                note(NOTE, earlier.note())
                await run_in_thread(self._tidy)
                if earlier.other_command:
                    self._printer.say(f"Run {earlier.run_id} began with another command. Its items are not run again.")
                report = await self._scan()
                # Still inside the run: if this is interrupted, what has not been printed can be had again.
                await self._print(report)
                for task in self._tasks.values():
                    if task.output is not None and not task.is_done:
                        self._files.discard(task.output.stdout)
                        self._files.discard(task.output.stderr)
                if report.halted or not report.complete:
                    if self._feed.stopped:
                        raise _LeftUnfinished
                elif not self._manner.named:
                    await run_in_thread(self._files.clear)
        return report

    def _tidy(self) -> None:
        remove_orphans(self._store)
        if self._earlier.fresh:
            self._files.clear()

    async def _scan(self) -> ScanReport:
        feed = self._feed
        result: ScanResult[Batch, None] = ScanResult([], [], [], False)
        with self._scope:
            result = await scan(self._one, feed, concurrency=self._manner.jobs, label=label_of, on_progress=self._ended)
        if feed.error is not None:
            await self._printer.flush()
            raise feed.error
        all_read = feed.is_read
        # From our own tasks, since there is no result if the budget ran out while commands were still being ended.
        errors = {id(batch): error for batch, error in result.failed}
        done, failed, pending = [], [], []
        for key, task in self._tasks.items():
            if task.is_done:
                done.append(task)
            elif error := errors.get(key, task.error):
                failed.append((task, error))
            else:
                pending.append(task.batch)
        pending += feed.waiting.copy()
        return ScanReport(
            self._earlier.run_id, self._manner.store_option, done, failed, pending, all_read, self._halted
        )

    async def _one(self, batch: Batch) -> None:
        number, task = len(self._tasks), Task(batch)
        self._tasks[id(batch)] = task
        is_shown = self._rules.effects
        try:
            await self._runner.run(number, task)
            task.is_done = is_shown = True
        except Exception as error:
            if remaining() > 0:  # One that the scan's own deadline cut is pending, and will print it all again.
                task.error, is_shown = error, True
            raise
        finally:
            self._items_ended += len(batch)
            went_wrong = is_shown and (not task.is_done or (task.output is not None and task.output.returncode != 0))
            self._halted |= self._manner.halt and task.ran and went_wrong
            if self._halted or self._runner.disk_is_full:
                self._feed.stop()
            if not self._manner.as_json:
                self._take_turn(number, task if is_shown else None)

    def _take_turn(self, number: int, task: Task | None) -> None:
        """Print in input order, as soon as all the earlier items have ended."""
        if self._manner.unordered:
            self._show(task)
            return
        self._unprinted[number] = task
        while self._next_to_print in self._unprinted:
            self._show(self._unprinted.pop(self._next_to_print))
            self._next_to_print += 1

    def _show(self, task: Task | None) -> None:
        if task is None or task.output is None:
            return
        for fd, kept in ((OUT, task.output.stdout), (ERR, task.output.stderr)):
            if kept:
                chunks: Iterable[bytes] = self._files.chunks(kept)
                if self._manner.tag:
                    chunks = tagged(chunks, tag_of(task.batch))
                elif not task.is_done:
                    chunks = tagged(chunks, b"")  # Or its last line would run into the next item's first.
                self._printer.write(fd, chunks)

    def _ended(self, ended: int, total: int | None) -> None:
        feed = self._feed
        if feed.is_read:
            heartbeat(total=feed.batches)
        if self._printer.has_bar:
            eta = self._scope.eta if feed.is_read else None
            remark = f"about {show(eta.expected)} to go (up to {show(eta.high)})" if eta else ""
            self._printer.progress = self._items_ended, feed.items if feed.is_read else None, remark

    async def _print(self, report: ScanReport) -> None:
        self._printer.end_bar()
        if self._manner.as_json:
            self._printer.write(OUT, report.json(self._files, batched=self._manner.batched))
        else:
            await self._printer.flush()
            for line in report.lines():
                self._printer.say(line)
        await self._printer.flush()
