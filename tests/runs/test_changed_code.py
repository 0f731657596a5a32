"""What else identifies a call: its step's module and defaults, self and captured values, and what it changes."""

import asyncio
import dataclasses
import itertools
import sys
import time
import types
import uuid
from contextlib import suppress

import anyio
import pydantic
import pytest

import agentguard as ag
from agentguard import runs
from agentguard._budgets.scope import current_scope
from agentguard._runs import records
from agentguard.stores import open_store
from tests.support import virtual

BILLING = """
import agentguard as ag

@ag.step({options})
async def {name}(cents):
    paid.append(__name__)
    return __name__
"""


@pytest.fixture
def load(monkeypatch):
    def load(module, name="pay", options=""):
        made = types.ModuleType(module)
        made.paid = load.paid
        exec(BILLING.format(name=name, options=options), vars(made))
        monkeypatch.setitem(sys.modules, module, made)
        return getattr(made, name)

    load.paid = []
    return load


async def in_run(call):
    async with ag.resumable("run"):
        return await call()


@virtual
async def test_a_step_that_moves_replays(load):
    assert await in_run(lambda: load("old")(25)) == "old"
    sys.modules["old"].pay = moved = load("new")
    assert await in_run(lambda: moved(25)) == "old"
    assert load.paid == ["old"]


@virtual
async def test_live_steps_of_one_name_stay_distinct(load):
    card, bank = load("card", options="key=str"), load("bank", options="key=str")
    await in_run(lambda: card(25))
    assert await in_run(lambda: asyncio.gather(bank(25), card(25))) == ["bank", "card"]


@pytest.mark.parametrize("options", ["idempotent=False", "idempotent=False, key=str"])
@pytest.mark.parametrize("scanned", [False, True])
@virtual
async def test_a_renamed_effect_is_refused_until_it_has_its_old_name(load, options, scanned):
    async def call(step):
        if scanned and (failed := (await ag.scan(step, [25])).failed):
            raise failed[0][1]
        return scanned or await step(25)

    await in_run(lambda: call(load("billing", options=options)))
    with pytest.raises(ag.CheckpointError, match="name='pay'"):
        await in_run(lambda: call(load("billing", "charge", options)))
    await in_run(lambda: call(load("billing", "charge", f"{options}, name='pay'")))
    assert len(load.paid) == 1


class Plain:
    def __init__(self, name):
        self.calls, self.made_at = 0, time.time_ns()
        self._customer = name.lower()

    @ag.step(idempotent=False)
    async def charge(self, cents):
        self.calls += 1
        return uuid.uuid4().hex


@dataclasses.dataclass
class Data:
    name: str
    calls: int = 0
    charge = Plain.__dict__["charge"]


class Model(pydantic.BaseModel):
    name: str

    @ag.step(idempotent=False)
    async def charge(self, cents):
        return uuid.uuid4().hex


def closure(name):
    calls = 0

    @ag.step(idempotent=False)
    async def charge(cents):
        nonlocal calls
        calls += 1
        return name + uuid.uuid4().hex

    return types.SimpleNamespace(charge=charge)


@pytest.mark.parametrize("make", [Plain, Data, lambda name: Model(name=name), closure])
@virtual
async def test_another_object_never_gets_this_ones_result(make):
    async def charge_all(*names):
        customers = [make(name) for name in names]
        return [await customer.charge(5) for customer in customers for _ in range(2)]

    receipts = await in_run(lambda: charge_all("ann", "bo"))
    assert len(set(receipts)) == 4
    assert await in_run(lambda: charge_all("bo", "ann")) == receipts[2:] + receipts[:2]
    with pytest.raises(ag.CheckpointError, match=r"another value of (self\.)?(_customer|name)"):
        await in_run(lambda: charge_all("cy"))


@virtual
async def test_with_a_key_fields_are_compared_only_within_an_entry():
    keyed = Plain.charge.with_options(key=lambda self, cents: cents)
    receipt = await in_run(lambda: keyed(Plain("token 1"), 5))
    async with ag.resumable("run"):
        assert await keyed(Plain("token 2"), 5) == receipt
        with pytest.raises(ag.CheckpointError, match=r"two values of self\._customer"):
            await keyed(Plain("token 3"), 5)


@virtual
async def test_giving_a_step_a_key_keeps_its_saved_calls():
    receipt = await in_run(lambda: Plain("ann").charge(5))
    assert await in_run(lambda: Plain("ann").charge.with_options(key=lambda self, cents: cents)(5)) == receipt


@virtual
async def test_defaults_count_by_value():
    made = itertools.count()

    def deploy(signature):
        namespace = {"__name__": "shop", "made": made, "client": object()}
        exec(f"async def convert({signature}): return next(made)", namespace)
        return ag.step(namespace["convert"], idempotent=True)

    assert await in_run(lambda: deploy("amount, to='EUR'")(1)) == 0
    assert await in_run(lambda: deploy("amount, to='USD'")(1)) == 1
    assert await in_run(lambda: deploy("amount, to='USD'")(1, "EUR")) == 0
    assert await in_run(lambda: deploy("amount, to='EUR'")(1, "USD")) == 1
    assert await in_run(lambda: deploy("amount, to='EUR', exact=False, client=client")(1)) == 0
    assert await in_run(lambda: deploy("amount, to='EUR', exact=True")(1)) == 2


@dataclasses.dataclass
class Report:
    lines: list
    title: str = ""


CHANGES = {
    "append": (lambda: [1], lambda value: value.append(2)),
    "sort": (lambda: [{"n": 2}, {"n": 1}], lambda value: value.sort(key=lambda row: row["n"])),
    "nested": (lambda: {"seen": {1}, "old": 0}, lambda value: (value["seen"].add(2), value.pop("old"))),
    "object": (lambda: Report([]), lambda value: (value.lines.append("a"), setattr(value, "title", "b"))),
    "model": (lambda: Model(name="a"), lambda value: setattr(value, "name", "b")),
    "in a tuple": (lambda: (1, bytearray()), lambda value: value[1].extend(b"a")),
}


@pytest.mark.parametrize("kind", CHANGES)
@virtual
async def test_a_change_to_an_argument_is_made_again(kind):
    make, change = CHANGES[kind]
    calls = []

    @ag.step
    async def edit(value):
        calls.append(change(value))

    first, second = make(), make()
    for value in (first, second):
        await in_run(lambda value=value: edit(value))
    assert (first == second != make(), len(calls)) == (True, 1)


@virtual
async def test_a_change_reaches_those_who_hold_a_part_of_the_argument():
    @ag.step(idempotent=True)
    async def mark(state):
        state["rows"][0]["done"] = True

    for _ in range(2):
        row = {"done": False}
        await in_run(lambda row=row: mark({"rows": [row]}))
        assert row == {"done": True}


@virtual
async def test_a_growing_argument_is_saved_once():
    @ag.step(idempotent=True)
    async def talk(conversation):
        conversation.append("r" * 100)

    for _ in range(2):
        conversation = []
        async with ag.resumable("run"):
            for _ in range(200):
                await talk(conversation)
        assert len(conversation) == 200
    assert sum(map(len, open_store(None).read("run"))) < 200 * 500


@pytest.mark.parametrize("idempotent", [True, False])
@virtual
async def test_a_change_to_a_shared_argument_is_never_lost_in_silence(idempotent, caplog):
    @ag.step(idempotent=idempotent)
    async def audit(seconds, findings):
        await anyio.sleep(seconds)
        findings.append(seconds)

    async def both():
        findings = []
        await asyncio.gather(audit(1, findings), audit(2, findings))
        return findings

    assert await in_run(both) == [1, 2]
    if idempotent:
        assert await in_run(both) == [1, 2]
        return
    assert "changed its argument findings" in caplog.text
    with pytest.raises(ag.CheckpointError, match="runs match run ") as refusal:
        await in_run(both)
    runs.match("run", str(refusal.value).partition("match run ")[2][:12])
    assert await in_run(both) == []


@virtual
async def test_another_tasks_change_to_an_argument_is_not_made_twice():
    @ag.step(idempotent=True)
    async def look(seen):
        await anyio.sleep(2)

    async def add(seen):
        await anyio.sleep(1)
        seen.append("theirs")

    async def both():
        seen = []
        await asyncio.gather(look(seen), add(seen))
        return seen

    assert await in_run(both) == await in_run(both) == ["theirs"]


@pytest.mark.parametrize("together", [False, True])
@virtual
async def test_changes_by_inner_steps_are_saved_with_the_outer_one(together):
    @ag.step
    def add(rows, row):
        rows.append(row)

    @ag.step
    async def fill(rows):
        await (asyncio.gather(add(rows, "a"), add(rows, "a")) if together else add(rows, "a"))
        rows.append("end")

    for _ in range(2):
        rows = []
        await in_run(lambda rows=rows: fill(rows))
        assert rows == ["a"] * (1 + together) + ["end"]


@pytest.mark.parametrize("repeats_itself", [True, False])
@virtual
async def test_an_interrupted_stream_goes_on_only_if_it_repeats_what_was_acted_on(repeats_itself):
    tokens, sent = itertools.count(), []

    @ag.step(idempotent=True)
    async def lines():
        for number in range(4):
            yield number if repeats_itself else next(tokens)

    @ag.step
    async def send(line):
        sent.append(line)

    async def session(stop_at=None, **options):
        async with ag.resumable("run", **options):
            stream = lines()
            async for line in stream:
                await send(line)
                if line == stop_at:
                    break
        await stream.aclose()  # Too late for the run to hear of it, as after a crash.

    await session(stop_at=1)
    if not repeats_itself:
        with pytest.raises(ag.CheckpointError, match="retry=True"):
            await session()
        assert sent == [0, 1]
    await session(retry=not repeats_itself)
    assert sent == ([0, 1, 2, 3] if repeats_itself else [0, 1, 3, 4, 5, 6])


@pytest.mark.parametrize("closed", [True, False])
@virtual
async def test_a_stream_that_was_left_early_and_acted_on_gives_the_same_items(closed):
    tokens, sent = itertools.count(), []

    @ag.step(idempotent=True)
    async def draft():
        while True:
            yield next(tokens)

    @ag.step
    async def send(text):
        sent.append(text)

    async def program():
        stream = draft()
        text = [await anext(stream), await anext(stream)]
        if closed:
            await stream.aclose()
        await send(text)
        await stream.aclose()

    for _ in range(2):
        await in_run(program)
    assert sent == [[0, 1]]


@virtual
async def test_inner_idempotency_keys_are_the_same_on_each_attempt_outside_a_run():
    attempts = []

    @ag.step(idempotent=True)
    async def charge(cents, client):
        return ag.idempotency_key()

    @ag.step(idempotent=True, attempts=2)
    async def checkout():
        amounts = (5, 5, 7) if len(attempts) % 2 else (7, 5, 5)
        attempts.append(sorted([(cents, await charge(cents, object())) for cents in amounts]))
        raise ConnectionError

    for _ in range(2):
        with suppress(ConnectionError):
            await checkout()
    assert attempts[0] == attempts[1] and attempts[2] == attempts[3]
    assert len({key for attempt in attempts for _, key in attempt}) == 6


@virtual
async def test_a_record_of_an_unknown_kind_is_refused():
    async with ag.resumable("run"):
        current_scope().call.run.note((len(records.KINDS), "from the future"))
    with pytest.raises(ag.CorruptData, match="later version"):
        await in_run(list)


@virtual
async def test_a_plain_object_among_the_fields_counts_by_its_own():
    class Account:
        def __init__(self, user):
            self.user, self.connection = user, object()

    class Wallet:
        def __init__(self, user):
            self.account = Account(user)

        @ag.step(idempotent=True)
        async def balance(self):
            return self.account.user, uuid.uuid4().hex

    ann, bo, ann_again = [await in_run(Wallet(user).balance) for user in ("ann", "bo", "ann")]
    assert (ann, bo[0]) == (ann_again, "bo")
