"""Which run a scan belongs to, and what that run has done so far."""

import hashlib
import itertools
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import click

from agentguard._base.errors import CheckpointError
from agentguard._cli.scan.inputs import status_of
from agentguard._cli.scan.items import Batch, Template, batch_of
from agentguard._cli.scan.outputs import database_of
from agentguard._codec.fingerprints import fingerprint
from agentguard._runs.admin import list_runs
from agentguard._runs.inspection import RunInfo, inspect_run
from agentguard._runs.states import STATES
from agentguard._stores.protocol import DEFAULT_FOLDER, Store

NOTE = "scan"
"""The name of a run's note on the scan that it holds. Scans of 0.1.0 have none."""
NOTE_FORMAT = 1

_RELEASED_ID = re.compile("scan-[0-9a-f]{12}")
_COMPARED = 20


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def step_name(template: Template) -> str:
    """Other arguments take other times, but may hold secrets, so only their digest is in the name."""
    return f"{os.path.basename(template.words[0])}-{_digest(template.words)[:6]}"


def plain_name(item: str) -> str:
    """A glob and ``find`` name one file differently."""
    return item.removeprefix("./")


@dataclass(frozen=True, slots=True)
class Request:
    """What decides which run a scan goes on with."""

    store: Store
    command: tuple[str, ...]
    effects: bool
    fresh: bool

    @property
    def step(self) -> str:
        return step_name(Template(self.command))

    @property
    def family(self) -> str:
        """Begins the ids of the runs of this command in this folder."""
        database, here = database_of(self.store), os.getcwd()
        # A folder that holds its store may be moved or copied.
        place = os.path.relpath(database) if database and database.startswith(here + os.sep) else here
        return "scan-" + _digest(place, self.command)[:10]


class Earlier:
    """A run as this scan finds it."""

    def __init__(self, request: Request, run_id: str, info: RunInfo | None) -> None:
        self.run_id = run_id
        self.fresh = request.fresh
        self.step = request.step
        self.other_command = False
        self.unsettled: list[Batch] = []
        self._request = request
        self._batches: dict[str, Batch] = {}
        self._released: dict[str, float] = {}
        """When each call of 0.1.0 that has a result, or may have had an effect, started."""
        calls = () if info is None or self.fresh else info.calls
        if info is None or not calls:
            return
        _check_same_kind(request, info)
        if request.effects:
            # The name is part of a call's id, and an edit of the command must not make the items run again.
            self.step, self.other_command = calls[0].name, calls[0].name != request.step
        for call in calls:
            if call.name == self.step and (call.outcome in ("ok", "settled") or call.unsettled):
                if call.item is None:
                    self._released[call.id] = call.started_at
                else:
                    batch = batch_of(call.item)
                    if call.unsettled:
                        self.unsettled.append(batch)
                    self._batches.update((self._name(item), batch) for item in batch)

    def note(self) -> dict[str, object]:
        return {"format": NOTE_FORMAT, "family": self._request.family, "effects": self._request.effects}

    def with_unsettled(self, items: list[str]) -> list[str]:
        """An unknown outcome keeps the run unfinished, so it must be reported even if its item has gone."""
        given = set(map(plain_name, items)) if self.unsettled else set()
        return items + [batch[0] for batch in self.unsettled if given.isdisjoint(map(plain_name, batch))]

    def _name(self, item: str) -> str:
        return plain_name(item) if self._request.effects else item

    def batch_with(self, item: str) -> Batch | None:
        """The batch in which an item has been run."""
        batch = self._batches.get(self._name(item))
        if batch is None and self._released:
            name = plain_name(item)
            spellings = (item, name, f"./{name}") if self._request.effects else (item,)
            return next(((each,) for each in spellings if self.released_call(each)), None)
        return batch

    def released_call(self, item: str) -> tuple[tuple[object, ...], float] | None:
        """The key and the start of the call that 0.1.0 made for an item. It knew a file by its size and time."""
        if not self._released:
            return None
        status = None if self._request.effects else status_of(item)
        key = item, ((status.st_size, status.st_mtime_ns) if status and stat.S_ISREG(status.st_mode) else None)
        function = fingerprint(("agentguard.cli.scan", "_step_for.<locals>.run_command", self.step))
        started = self._released.get(hashlib.blake2b(function + fingerprint(key), digest_size=16).hexdigest())
        return None if started is None else (key, started)


def _note_of(info: RunInfo) -> dict[str, object]:
    note = info.notes.get(NOTE)
    if isinstance(note, dict) and note.get("format") != NOTE_FORMAT:
        raise CheckpointError(f"run {info.id!r} is a scan by a later version of agentguard")
    return note if isinstance(note, dict) else {}


def _check_same_kind(request: Request, info: RunInfo) -> None:
    """Items are known differently with and without ``--not-idempotent``, so a change would run them all again."""
    if _note_of(info).get("effects", request.effects) != request.effects:
        raise click.UsageError(
            f"this scan was begun {'without' if request.effects else 'with'} --not-idempotent (run {info.id}). "
            "Go on with it in the same way, or give --fresh to run every item again"
        )


def named(request: Request, run_id: str) -> Earlier:
    known = not request.fresh and request.store.entry(run_id) is not None
    return Earlier(request, run_id, inspect_run(run_id, store=request.store) if known else None)


def find(request: Request, items: Iterable[str], taken: set[str]) -> tuple[Earlier, Iterable[str]]:
    """The unfinished run of this command in this folder, or a new one; and the items, of which it may read some.

    ``taken`` has the ids that another scan was quicker to take.
    """
    family = request.family
    unfinished = list_runs(state=set(STATES) - {"finished"}, store=request.store)
    held = taken | {run.run_id for run in unfinished if run.owner is not None}
    ours, released = [], []
    for run in unfinished:
        if run.run_id.partition(".")[0] == family:
            ours.append(inspect_run(run.run_id, store=request.store))
        elif _RELEASED_ID.fullmatch(run.run_id):
            info = inspect_run(run.run_id, store=request.store)
            if _note_of(info).get("family") == family:
                ours.append(info)
            elif not _note_of(info) and any(call.name == request.step for call in info.calls):
                released.append(info)
    if released:
        items = list(items)
        ours += _made_here(request, released, items, must_know=not ours)

    for info in ours:
        if info.id in held and (request.effects or _note_of(info).get("effects")):
            raise beside_another(info.id)
    free = [info for info in ours if info.id not in held]
    if len(free) > 1:
        # Scans that ran side by side each go back to their own.
        rest = iter(items)
        first = list(itertools.islice(rest, _COMPARED))
        items = items if isinstance(items, list) else itertools.chain(first, rest)
        free.sort(key=lambda info: -len(set(first).intersection(_items_of(info))))
    if free:
        return Earlier(request, free[0].id, free[0]), items
    ids = (family if number == 1 else f"{family}.{number}" for number in itertools.count(1))
    new = Earlier(request, next(each for each in ids if each not in held), None)
    new.fresh = True
    return new, items


def beside_another(run_id: str) -> click.ClickException:
    return click.ClickException(
        f"another scan of this command is running here (run {run_id}), and with --not-idempotent the two could repeat "
        "an item. Wait for it to end"
    )


def _items_of(info: RunInfo) -> Iterator[str]:
    return (item for call in info.calls if call.item is not None for item in batch_of(call.item))


def _made_here(request: Request, released: list[RunInfo], items: list[str], *, must_know: bool) -> list[RunInfo]:
    """The one of these scans by 0.1.0 that ran in this folder. Its id is a digest of folder, command and items."""
    exact = "scan-" + _digest(os.getcwd(), request.command, sorted(items))[:12]
    if found := [info for info in released if info.id == exact]:
        return found
    if os.path.dirname(database_of(request.store) or "") == os.path.abspath(DEFAULT_FOLDER):
        return released[:1]
    if request.effects and must_know and not request.fresh:
        raise click.UsageError(
            f"version 0.1.0 left a scan of this command unfinished, with other items or in another folder. "
            f"Give --id {released[0].id} to go on with it, or a new --id if this is another scan"
        )
    return []
