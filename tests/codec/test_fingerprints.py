import collections
import dataclasses
import datetime as dt
import decimal
from pathlib import Path, PurePosixPath

import numpy as np

from agentguard.stores.codec import fingerprint
from tests.stores.processes import python
from tests.stores.samples import Level, Mode, Order, Point, Report


def test_values_that_differ_in_type_or_content_have_different_fingerprints():
    values = [
        *(1, 1.0, True, "1", b"1", bytearray(b"1"), 1 + 0j, decimal.Decimal(1), Level.LOW, np.int64(1), np.array(1)),
        *(None, "", [], (), {}, set(), frozenset(), collections.deque(), collections.OrderedDict(), [[]], [()]),
        *([1, 0], (1, 0), Point(1), {1, 0}, {1: 0}, {"1": 0}, {True: 0}, [0, 1], [[1], 0], [[1, 0]], 2**64, 2**65),
        *("fast", Mode.FAST, Path("fast"), PurePosixPath("fast"), [50, "fast"], (50, "fast"), ["a", "b"], ["ab"]),
        *(dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, tzinfo=dt.UTC), dt.date(2024, 1, 1)),
        *(Report(1), Report(2), Report(1, price=5), np.zeros(4), np.zeros((2, 2)), np.zeros(4, "i8")),
    ]
    prints = [fingerprint(placed) for value in values for placed in (value, {"argument": value})]
    assert len(set(prints)) == len(prints)
    assert set(map(len, prints)) == {16}


def test_order_and_layout_do_not_count():
    assert fingerprint({"a": 1, "b": Path("p")}) == fingerprint({"b": Path("p"), "a": 1})
    assert fingerprint([{"a": [1], "b": {1: 2, (3,): 4}}]) == fingerprint([{"b": {(3,): 4, 1: 2}, "a": [1]}])
    grid = np.arange(6).reshape(2, 3)
    assert fingerprint(grid) == fingerprint(np.asfortranarray(grid))
    assert fingerprint(Order(No=1)) == fingerprint(Order(No=1, note=""))


def test_classes_need_no_registration_and_differ_by_module():
    first, second = (dataclasses.make_dataclass("Item", ["a"]) for _ in range(2))
    first.__module__, second.__module__ = "shop", "depot"
    assert fingerprint(first(1)) == fingerprint(first(1)) != fingerprint(second(1))


def test_every_process_gives_the_same_fingerprint():
    code = """
        from agentguard.stores.codec import fingerprint
        words = set("the order of a set depends on the process".split())
        print(fingerprint({"words": words, "keyed": {(word,): frozenset(words) for word in words}}).hex())
    """
    assert python(code, PYTHONHASHSEED="1") == python(code, PYTHONHASHSEED="2")
