"""Dates, numbers, encodings and headings, as people save them."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from agentguard.prediction.history import HistoryRow

HEADER = "started_at,task,duration_s\n"


def at(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def dated(*cells):
    return HEADER + "".join(f'"{cell}",a,{number}\n' for number, cell in enumerate(cells))


@pytest.mark.parametrize(
    "cell",
    [
        "2025-03-17 9:05:00",
        "2025/3/17 9:05",
        "3/17/2025 9:05",
        "3/17/25 9:05 AM",
        "17/03/2025 09:05",
        "17.03.2025, 09:05:00",
        "17-Mar-25 09:05",
        "Mar 17, 2025 9:05am",
        "Mon, 17 Mar 2025 10:05:00 +0100",
        "Mon Mar 17 09:05:00 UTC 2025",
        "Mon Mar 17 2025 10:05:00 GMT+0100 (Central European Standard Time)",
        "2025-03-17 10:05:00 +0100 CET",
        "09:05 17/03/2025",
        "202503170905",
        "20250317090500",
        "20250317T090500Z",
        "1742202300",
        "1742202300000000000",
    ],
)
def test_one_moment_in_many_spellings(read, cell):
    assert [row.started_at for row in read(dated(cell))] == [at(2025, 3, 17, 9, 5)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("0", "day number"),
        ("250317", "day number"),
        ("86400000", "not a date|1980"),
        ("1.74220E+12", "rounded"),
        ("9999999999", "not a date|1980"),
        ("1970-01-01T00:00:00Z", "1980"),
        ("0001-01-01", "1980"),
        ("2205-03-17", "1980"),
        ("17/03/1925", "1980"),
        ("09:05", "whole date"),
        ("Mar 17", "whole date"),
        ("31/02/2025", "no date"),
        ("17/03/25", "--date-order dmy for 2025-03-17 or --date-order ymd for 2017-03-25"),
        ("2025-03-17 09:05 CST", "--timezone"),
        ("yesterday", "not a date"),
    ],
)
def test_a_date_that_is_implausible_or_ambiguous_is_refused(read, cell, message):
    with pytest.raises(ValueError, match=f"line 2: started_at is .*({message})"):
        read(dated(cell))


@pytest.mark.parametrize(("late", "month"), [("25/03/2025", 2), ("03/25/2025", 1)])
def test_the_last_date_of_a_long_column_settles_the_first(read, late, month):
    first = read(dated(*["01/02/2025"] * 20_000, late))[0]
    assert first.started_at == at(2025, month, 3 - month)


def test_a_column_in_two_orders_is_refused(read):
    with pytest.raises(ValueError, match=r"line 3: .*column's order"):
        read(dated("25/03/2025", "03/26/2025"))


@pytest.mark.parametrize("layout", ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%y %H:%M", "%y/%m/%d %H:%M"])
def test_a_column_is_read_right_or_refused_but_never_misread(read, layout):
    chance, understood = random.Random(layout), 0
    for _ in range(40):
        first = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=chance.randrange(400_000))
        moments = [first + timedelta(days=day) for day in range(chance.choice([1, 4, 40]))]
        try:
            rows = read(dated(*(moment.strftime(layout) for moment in moments)))
        except ValueError as error:
            assert "--date-order" in str(error)
        else:
            understood += 1
            assert [row.started_at for row in rows] == [moment.timestamp() for moment in moments]
    assert understood > 5


def test_options_settle_the_order_and_the_zone(read):
    rows = read(
        dated("01/02/2025 10:00", "2025-07-01 10:00 CEST", "2025-07-01T10:00Z"),
        date_order="dmy",
        timezone="Europe/Berlin",
    )
    assert [row.started_at for row in rows] == [at(2025, 2, 1, 9), at(2025, 7, 1, 8), at(2025, 7, 1, 10)]


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["1,234.5", "1,500"], [1234.5, 1500]),
        (",", ["1.234", "8,4"], [1234, 8.4]),
        (",", ["1.234"], [1.234]),
        ("\t", ["1.234", "1.234,5"], [1234, 1234.5]),
        (";", ["1,234"], [1.234]),
        (";", ["1\u00a0234,5", "1,5E+01"], [1234.5, 15]),
        (";", ["1.234", "0.125"], [1.234, 0.125]),
    ],
)
def test_the_file_as_a_whole_settles_the_decimal_mark(read, delimiter, cells, expected):
    lines = [HEADER.strip().split(","), *(["2025-03-17", "a", f'"{cell}"'] for cell in cells)]
    assert [row.duration for row in read("\n".join(map(delimiter.join, lines)))] == expected


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1500), (",", 1.5)])
def test_an_option_settles_the_decimal_mark(read, decimal, expected):
    assert read(f'{HEADER}2025-03-17,a,"1,500"', decimal=decimal)[0].duration == expected


@pytest.mark.parametrize(
    ("task", "encoding"),
    [
        ("créé à Paris", "cp1252"),
        ("análisis del año", "cp1252"),
        ("проверка", "cp1251"),
        ("ログイン", "cp932"),
        ("扫描", "utf-16"),
        ("é", "utf-8-sig"),
    ],
)
def test_text_in_the_encodings_of_windows(read, task, encoding):
    assert read(f"{HEADER}2025-03-17,{task},1\n".encode(encoding))[0].task == task


def test_the_first_accent_may_come_late(read):
    text = HEADER + f"2025-03-17,{'a' * 100_000},1\n" * 25 + "2025-03-17,Größe,1\n"
    assert read(text.encode("cp1252"))[-1].task == "Größe"


def test_an_unclear_encoding_is_refused_until_it_is_named(read):
    data = f"{HEADER}2025-03-17,登录,1\n".encode("gbk")
    with pytest.raises(ValueError, match="--encoding"):
        read(data)
    assert read(data, encoding="gbk")[0].task == "登录"


def test_accents_that_were_saved_apart_make_no_second_task(read):
    assert {row.task for row in read(f"{HEADER}2025-03-17,le\u00a0cafe\u0301,1\n2025-03-18,le café,1\n")} == {"le café"}


def test_other_headings_and_units_are_mapped_and_the_rest_named(read):
    columns = {"started_at": "When", "task": "tool name", "duration_ms": "Latency", "f_region": "Where"}
    rows = read("When,Tool Name,Latency,Where,Remark,requested_min\n2025-03-17,a,1500,eu,x,2\n", columns=columns)
    assert rows == [HistoryRow(at(2025, 3, 17), "a", 1.5, features={"region": "eu"}, limit=120)]
    assert read.notes == ["columns not used: Remark; --column NAME=HEADING reads one"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "lacks duration_s. It has 'started_at', 'task', 'took'.*--column"),
        ({"columns": {"duration_s": "took", "tenant": "customer"}}, "lacks tenant"),
        ({"columns": {"duration": "took"}}, "cannot fill 'duration'"),
        ({"columns": {"duration_s": "took"}, "timezone": "Mars/Olympus"}, "not a time zone"),
        ({"encoding": "klingon"}, "not an encoding"),
    ],
)
def test_a_wrong_or_missing_option_is_named(read, options, message):
    with pytest.raises(ValueError, match=message):
        read("started_at,task,took\n2025-03-17,a,1\n", **options)


def test_status_is_the_outcome_unless_there_is_another_or_it_is_left_out(read):
    words = {
        "Success": "ok",
        "FAILED": "error",
        "Timed out": "timeout",
        "canceled": "cancelled",
        "200": "ok",
        "500": "error",
    }
    text = "started_at,task,duration_s,Status\n" + "".join(f"2025-03-17,{word},1,{word}\n" for word in words)
    assert {row.task: row.outcome for row in read(text)} == words
    assert {row.outcome for row in read(text, columns={"outcome": ""})} == {"ok"}
    assert read("started_at,task,duration_s,status,outcome\n2025-03-17,a,1,archived,timeout")[0].outcome == "timeout"
    assert "status" in read.notes[0]


def test_files_joined_end_to_end_give_each_run_once(read):
    part = f"\ufeff{HEADER}2025-03-17,a,1\n"
    assert len(read(part + part + "2025-03-17T00:00Z,a,1.0\n2025-03-17,a,2\n")) == 2
    assert read.notes == ["left out 2 of its runs, which repeat earlier ones"]
