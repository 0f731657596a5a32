"""What a scan says at its end: a summary, or JSON."""

import codecs
import json
import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from agentguard._base.errors import BudgetExceeded, OutcomeUnknown
from agentguard._budgets.timings import show
from agentguard._cli.scan.items import Batch, label_of
from agentguard._cli.scan.outputs import OutputFiles
from agentguard._cli.scan.runner import Task


@dataclass(slots=True)
class ScanReport:
    run_id: str
    store_option: str | None
    done: list[Task]
    failed: list[tuple[Task, Exception]]
    pending: list[Batch]
    all_read: bool
    halted: bool

    @property
    def complete(self) -> bool:
        return self.all_read and not self.failed and not self.pending

    @property
    def non_zero(self) -> int:
        return _count(task for task in self.done if task.output and task.output.returncode)

    @property
    def earlier(self) -> int:
        return _count(task for task in self.done if not task.ran)

    def _why(self, error: Exception) -> str:
        if isinstance(error, BudgetExceeded):
            return f"timed out after {show(error.elapsed)}" + ", having printed nothing for --idle" * (
                error.reason == "idle"
            )
        if not isinstance(error, OutcomeUnknown):
            return str(error)
        # Any other URL may hold a password.
        url = self.store_option
        store = [] if url is None else ["--store", url if url.startswith("sqlite:") else "URL"]
        settle = shlex.join(["agentguard", "runs", "settle", self.run_id, error.call_id[:8], *store])
        return f"its outcome is unknown. Run `{settle}` with --rerun, or with --result null if it did its work."

    def lines(self) -> Iterator[str]:
        for task, error in self.failed:
            yield f"failed: {label_of(task.batch)}: {self._why(error)}"
        failed, pending = _count(task for task, _ in self.failed), sum(map(len, self.pending))
        more = "" if self.all_read else " or more"
        parts = [
            f"{_count(self.done):,} done ({self.non_zero:,} non-zero), {failed:,} failed, {pending:,}{more} pending."
        ]
        if self.earlier:
            parts.append(f"{self.earlier:,} result{'s' * (self.earlier > 1)} came from earlier.")
        if cuts := sum(len(task.cuts) for task in self._tasks()):
            parts.append(f"{cuts:,} cut short and started again.")
        if self.halted:
            parts.append("Halted.")
        if self.halted or not self.complete:
            parts.append(f"Run it again to go on (run {self.run_id}).")
        yield " ".join(parts)

    def _tasks(self) -> Iterator[Task]:
        yield from self.done
        yield from (task for task, _ in self.failed)

    def json(self, files: OutputFiles, *, batched: bool) -> Iterator[bytes]:
        """In pieces, since the output in it may not fit in memory."""

        def names(batch: Batch) -> dict[str, object]:
            items = list(map(_text, batch))
            return {"items": items} if batched or len(items) > 1 else {"item": items[0]}

        def entry(task: Task, **facts: object) -> Iterator[str]:
            yield _dumps({**names(task.batch), **facts})[:-1]
            streams = (task.output.stdout, task.output.stderr) if task.output else (b"", b"")
            for name, kept in zip(("stdout", "stderr"), streams, strict=True):
                yield f', "{name}": "'
                yield from (_dumps(text)[1:-1] for text in codecs.iterdecode(files.chunks(kept), "utf-8", "replace"))
                yield '"'
            yield "}"

        def pieces() -> Iterator[str]:
            yield _dumps({"id": self.run_id, "complete": self.complete, "earlier": self.earlier})[:-1]
            lists: dict[str, Iterable[Iterable[str]]] = {
                "done": (entry(task, returncode=task.output and task.output.returncode) for task in self.done),
                "failed": (entry(task, error=self._why(error)) for task, error in self.failed),
                "pending": ([_dumps(_text(item))] for batch in self.pending for item in batch),
                "cuts": (
                    [_dumps({**names(task.batch), "seconds": round(seconds, 3)})]
                    for task in self._tasks()
                    for seconds in task.cuts
                ),
            }
            for name, values in lists.items():
                yield f',\n "{name}": ['
                for place, value in enumerate(values):
                    yield ",\n  " if place else "\n  "
                    yield from value
                yield "]"
            yield "}\n"

        buffer = bytearray()
        for piece in pieces():
            buffer += piece.encode(errors="replace")
            if len(buffer) > 1 << 16:
                yield bytes(buffer)
                buffer.clear()
        yield bytes(buffer)


def _count(tasks: Iterable[Task]) -> int:
    return sum(len(task.batch) for task in tasks)


def _text(item: str) -> str:
    return os.fsencode(item).decode(errors="replace")


_dumps = json.JSONEncoder(ensure_ascii=False).encode
