import collections
import dataclasses
import datetime as dt
import functools
import random
import re
import subprocess
import threading
import tracemalloc
import typing

import msgpack
import numpy as np
import pydantic
import pytest
from dateutil import tz

from agentguard import CheckpointError, CorruptData
from agentguard._codec.encoding import Encoder, encode_if_small
from agentguard.stores.codec import (
    MAX_BYTES,
    MAX_DEPTH,
    KnownTypes,
    decode,
    encode,
    fingerprint,
    register_type,
    seal,
    unseal,
)
from tests.stores.processes import python
from tests.stores.samples import SAMPLES, TYPES, Colour, Point, Report, exact

both_ways = pytest.mark.parametrize("use", [encode, fingerprint])


def round_trip(value, types=TYPES):
    return decode(encode(value, types), types)


def random_key(rng, depth):
    if depth and rng.random() < 0.3:
        return rng.choice([tuple, frozenset])(random_key(rng, depth - 1) for _ in range(rng.randrange(3)))
    number = rng.getrandbits(rng.choice([3, 32, 63, 64, 65, 200])) * rng.choice([1, -1])
    text = "".join(chr(rng.choice([rng.randrange(128), rng.randrange(0x11000)])) for _ in range(rng.randrange(5)))
    return rng.choice([None, True, number, number / 7, text, rng.randbytes(3), Colour.RED])


def random_value(rng, depth=4):
    if not depth or rng.random() < 0.2:
        return rng.choice(list(SAMPLES.values())) if rng.random() < 0.1 else random_key(rng, 0)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    pairs = [(random_key(rng, 2), item) for item in items]
    keys = {key for key, _ in pairs}
    containers = [
        tuple(items),
        collections.deque(items),
        collections.OrderedDict(pairs),
        Point(1, items),
        Report(items),
    ]
    return rng.choice([items, dict(pairs), {str(key): item for key, item in pairs}, keys, rng.choice(containers)])


def nested(wrap, levels):
    return functools.reduce(lambda inner, _: wrap(inner), range(levels), 0)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_value_comes_back_exactly(name):
    assert exact(round_trip(SAMPLES[name])) == exact(SAMPLES[name])


@pytest.mark.parametrize("zone", [tz.tzutc(), tz.tzlocal(), tz.tzoffset(None, 7200), tz.tzoffset("NST", -12600)])
def test_the_times_in_a_boto3_response_come_back_exactly(zone):
    response = {"LastModified": dt.datetime(2024, 7, 1, 12, tzinfo=zone)}
    assert repr(round_trip(response)) == repr(response)
    assert fingerprint(round_trip(response)) == fingerprint(response)


def test_a_local_time_is_the_same_moment_on_a_machine_in_another_zone():
    code = """
        import datetime, os, time
        from dateutil import tz
        from agentguard.stores.codec import decode, encode

        def move_to(zone):
            os.environ["TZ"] = zone
            time.tzset()

        move_to("EST5")
        saved = encode(datetime.datetime(2024, 7, 1, 12, tzinfo=tz.tzlocal()))
        move_to("JST-9")
        print(decode(saved).isoformat())
    """
    assert python(code) == "2024-07-01T12:00:00-05:00"


def test_a_zone_that_the_program_registers_keeps_the_form_that_it_was_given():
    code = """
        import datetime
        from dateutil import tz
        from agentguard.stores.codec import decode, encode, register_type

        moment = datetime.datetime(2024, 7, 1, tzinfo=tz.tzutc())
        before = encode(moment)
        register_type(tz.tzutc, encode=lambda zone: "my form", decode=lambda saved: tz.tzutc())
        print(b"my form" in encode(moment), decode(encode(moment)) == decode(before) == moment)
    """
    assert python(code) == "True True"


def test_each_sample_also_comes_back_alone_and_inside_plain_data():
    for value in [item for sample in SAMPLES.values() if type(sample) is list for item in sample]:
        for placed in (value, {"a": [1, {"b": value}]}):
            assert exact(round_trip(placed)) == exact(placed)


def test_random_values_come_back_exactly_and_keep_their_fingerprints():
    rng = random.Random(1)
    for _ in range(1500):
        value = random_value(rng)
        back = round_trip(value)
        assert exact(back) == exact(value)
        assert fingerprint(back) == fingerprint(value)


def test_a_small_value_has_the_bytes_that_writing_it_piece_by_piece_gives(monkeypatch):
    rng = random.Random(2)
    values = [random_value(rng) for _ in range(1500)]
    values += [*SAMPLES.values(), *([sample] * 30 for sample in SAMPLES.values()), [{"b": "x" * 999, "a": (1,)}] * 999]
    at_once = [(encode(value, TYPES), fingerprint(value)) for value in values]
    monkeypatch.setattr(Encoder, "_pack_small", lambda self, items: None)
    assert [(encode(value, TYPES), fingerprint(value)) for value in values] == at_once


def test_plain_data_is_bare_msgpack():
    assert encode(SAMPLES["json"]) == msgpack.packb(SAMPLES["json"])


def test_nan_and_views_of_arrays_come_back():
    assert repr(round_trip([float("nan")])) == "[nan]"
    view = np.arange(24).reshape(4, 6)[::2, ::-3]
    assert np.array_equal(round_trip(view), view)


def test_models_come_back_equal_without_being_validated_again():
    assert round_trip(SAMPLES["models"]) == SAMPLES["models"]


def _with_attribute(value):
    value.added = 1
    return value


class Zone(dt.tzinfo):
    pass


class Text(str):
    pass


@dataclasses.dataclass
class Rows(list):
    title: str = ""


class Slotted(pydantic.BaseModel):
    __slots__ = ("hidden",)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (object(), "object"),
        (len, "builtin_function"),
        (type("Made", (), {}), "type"),
        (iter([]), "list_iterator"),
        (memoryview(b"a"), "memoryview"),
        ({memoryview(b"a"): 1}, "memoryview"),
        (Text("a"), "Text"),
        ({Text("a"): 1}, "Text"),
        (Rows(), "Rows"),
        (Slotted(), "Slotted"),
        (ValueError("a"), "ValueError"),
        (msgpack.Timestamp(1), "Timestamp"),
        (dt.datetime(2024, 1, 1, tzinfo=Zone()), "Zone"),
        (collections.defaultdict(lambda: 1), "defaultdict"),
        (_with_attribute(collections.OrderedDict()), "OrderedDict"),
        (_with_attribute(subprocess.CompletedProcess([], 0)), "CompletedProcess"),
        (np.ma.array([1]), "MaskedArray"),
        (np.zeros(1, np.dtype("i4", metadata={"unit": "m"})), "ndarray"),
        (np.str_("a\0"), "str_"),
        (pydantic.SecretStr("a"), "SecretStr"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
@both_ways
def test_what_would_not_come_back_exactly_is_refused_by_name(use, value, name):
    with pytest.raises(CheckpointError, match=f"cannot {'save' if use is encode else 'fingerprint'} .*{name}"):
        use({"result": [value]})


def test_a_users_own_extension_is_not_mistaken_for_a_tag():
    with pytest.raises(CheckpointError, match="ExtType"):
        encode([msgpack.ExtType(10, b""), 1])


def test_a_cached_property_is_kept_if_it_can_be_and_never_changes_the_fingerprint():
    @dataclasses.dataclass
    class Job:
        ticket = functools.cached_property(lambda self: random.random())
        lock = functools.cached_property(lambda self: threading.Lock())

    def step() -> Job: ...

    job = Job()
    assert job.lock and job.ticket is not None
    assert vars(round_trip(job, KnownTypes.of(step))) == {"ticket": job.ticket}
    assert fingerprint(job) == fingerprint(Job())


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"a": x}, lambda x: {(): 1, 1: x}])
@both_ways
def test_nesting_works_up_to_the_limit_and_is_refused_past_it(use, wrap):
    deep = nested(wrap, MAX_DEPTH - 1)
    assert round_trip(deep) == deep
    assert use(deep)
    for levels in (MAX_DEPTH + 1, 20_000):
        with pytest.raises(CheckpointError, match=f"more than {MAX_DEPTH} levels"):
            use(nested(wrap, levels))


@both_ways
def test_a_cycle_is_refused(use):
    wide, report = [], Report(None)
    wide += [wide] * 1000
    report.content = {"parent": report}
    for value in (wide, report):
        with pytest.raises(CheckpointError, match="contains itself"):
            use(value) if use is fingerprint else use(value, TYPES)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(MAX_BYTES + 1),
        lambda: ["x" * 1_000_000] * 1_000_000,
        lambda: nested(lambda x: [x] * 10, 30),
        lambda: nested(lambda x: (x, x), 100),
        lambda: np.broadcast_to(0.0, (10**6, 10**6)),
    ],
)
@both_ways
def test_a_value_past_the_size_limit_is_refused_before_it_is_written_out(use, make):
    with pytest.raises(CheckpointError, match="larger than 256 MiB"):
        use(make())


def test_registering_checks_its_arguments():
    with pytest.raises(TypeError, match="needs a class"):
        register_type(Report(1))
    with pytest.raises(TypeError, match="together"):
        register_type(Text, encode=str)
    with pytest.raises(TypeError, match="needs encode= and decode="):
        register_type(Text)
    with pytest.raises(ValueError, match="already has a stored form"):
        register_type(set, encode=list, decode=set)


def test_a_failing_converter_is_a_checkpoint_error():
    @register_type(encode=lambda value: 1 / value.number, decode=lambda saved: saved)
    @dataclasses.dataclass
    class Odd:
        number: int

    with pytest.raises(CheckpointError, match="Odd: its encode function raised ZeroDivisionError"):
        encode(Odd(0))
    with pytest.raises(CheckpointError, match="Odd returned float"):
        round_trip(Odd(1))


def damaged(rng, data):
    at = rng.randrange(len(data))
    changed = data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :]
    return rng.choice([changed, changed, data[:at], data[:at] + data[at + 1 :], data + rng.randbytes(2)])


def test_any_damage_to_a_sealed_record_is_noticed():
    rng = random.Random(2)
    records = [seal(encode(value, TYPES), 3) for value in SAMPLES.values()]
    for _ in range(20_000):
        with pytest.raises(CorruptData):
            unseal(damaged(rng, rng.choice(records)), 3)


def test_a_record_is_bound_to_its_position_and_version():
    assert unseal(seal(b"", 5), 5) == b""
    with pytest.raises(CorruptData, match="out of place"):
        unseal(seal(b"a", 5), 6)
    with pytest.raises(CorruptData, match="later version"):
        unseal(b"\3" + seal(b"a")[1:])
    with pytest.raises(CorruptData, match="later version"):
        decode(b"\xc1\2\xc0")


@pytest.mark.filterwarnings("ignore")
def test_the_decoder_meets_damaged_bytes_with_a_value_or_a_typed_error():
    rng = random.Random(3)
    encoded = [encode(value, TYPES) for value in SAMPLES.values()]
    outcomes = collections.Counter()
    for _ in range(15_000):
        try:
            decode(damaged(rng, rng.choice(encoded)), TYPES)
            outcomes["value"] += 1
        except CheckpointError as error:
            outcomes[type(error)] += 1
    assert outcomes.keys() == {"value", CorruptData, CheckpointError}


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x91" * 100_000,
        b"\xc1\1" + b"\x92\xc7\0\x0a" * 100_000 + b"\0",
        b"\xdd\xff\xff\xff\xff",
        b"\xd6\xff\0\0\0\1",
        b"\xc7\0\x0a",
        b"\xc1\1\x92\0\xc7\0\x0a",
        b"\xc1\1\x91\xc7\0\x7f",
        b"\xc1\1\x92\xc7\0\x0b\xcf\0\0\1\0\0\0\0\0",
    ],
    ids=["empty", "deep", "deep tags", "long", "timestamp", "tag", "stray tag", "unknown tag", "terabyte"],
)
def test_nonsense_is_corrupt_data(data):
    with pytest.raises(CorruptData):
        decode(data)


def test_ordinary_values_load_neither_numpy_nor_pydantic():
    code = """
        import dataclasses, pathlib, sys
        from agentguard.stores.codec import *

        @register_type
        @dataclasses.dataclass
        class Item:
            path: pathlib.Path

        value = {(1,): Item(pathlib.Path("a"))}
        assert decode(encode(value)) == value and fingerprint(value)
        print(sorted({"numpy", "pydantic", "pydantic_core", "sqlite3", "zoneinfo"} & sys.modules.keys()))
    """
    assert python(code) == "[]"


@dataclasses.dataclass(slots=True)
class SlottedHolder:
    inner: object


@dataclasses.dataclass
class Holder:
    inner: object


class HoldingModel(pydantic.BaseModel):
    inner: object


class HoldingTuple(typing.NamedTuple):
    inner: object


HOLDERS = KnownTypes.of_types(SlottedHolder, Holder, HoldingModel, HoldingTuple)


@pytest.mark.parametrize(
    ("wrap", "where"),
    [
        (lambda bad: {"sources": [{}, {"guard": bad}]}, "['sources'][1]['guard']"),
        (lambda bad: Holder({(1, 2): (0, SlottedHolder(bad))}), ".inner[(1, 2)][1].inner"),
        (lambda bad: [HoldingModel(inner=HoldingTuple(bad))], "[0].inner.inner"),
        (lambda bad: [*range(700), collections.deque([bad])], "[700][0]"),
        (lambda bad: {"a": {bad: 1}}, "['a'] (in a key)"),
        (lambda bad: {"a": {bad}}, "['a'] (in a set)"),
    ],
)
def test_a_refusal_says_where_in_the_value_the_trouble_is(wrap, where):
    for use in (lambda value: encode(value, HOLDERS), fingerprint):
        with pytest.raises(CheckpointError, match=f"type object at {re.escape(where)}: "):
            use(wrap(object()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [Holder("x" * 80) for _ in range(10_000)],
        lambda: {"rows": [{"id": index, "text": "x" * 80} for index in range(20_000)]},
        lambda: dict.fromkeys(range(10000), "é�" * 20),
        lambda: "é" * 1_000_000,
        lambda: Holder(bytes(2_000_000)),
    ],
)
def test_a_large_value_is_encoded_in_under_three_times_its_size(make):
    value = make()
    assert encode_if_small(value, HOLDERS) is None
    tracemalloc.start()
    try:
        data = encode(value, HOLDERS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(data)
    assert decode(data, HOLDERS) == value
