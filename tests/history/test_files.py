import gzip
import json

import pytest

from agentguard._history.files import traces
from agentguard.prediction.history import HistoryRow

HEADER = "started_at,task,duration_s\n"
AT = 1770177296.5
ISO = "2026-02-04T03:54:56.500Z"


def test_every_column_of_the_layout_is_read(read):
    text = (
        "started_at,task,tenant,size,duration_s,outcome,requested_s,f_model,f_n,f_warm,notes\n"
        f"{ISO},scan,t1,557,0.02,timeout,120,small,2,true,ignored\n"
        f"{ISO},scan,,-1,3,,,,,,\n"
    )
    expected = [
        HistoryRow(AT, "scan", 0.02, "timeout", "t1", 557, {"model": "small", "n": 2, "warm": True}, 120),
        HistoryRow(AT, "scan", 3),
    ]
    assert read(text) == read(gzip.compress(text.encode())) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffstarted_at,task,duration_s\r\n{ISO},扫描,1.5\r\n",
        f"started_at;task;duration_s\n{ISO};扫描;1,5",
        f"started_at;task;duration_s\n{ISO};扫描;1.5",
        f"Started At\tTask\tDuration (s)\n{ISO}\t扫描\t1.5\n",
        f"Runs of February\n\n{HEADER}\n,,\n{ISO}, 扫描 ,1.5,,\n",
        f"{HEADER}2026-02-04 03:54:56.5,扫描,1.5",
        f"{HEADER}2026/02/04 03:54:56.5 UTC,扫描,1.5",
        f"{HEADER}2026-02-04T11:54:56.5+08:00,扫描,1.5",
        f"{HEADER}1770177296.5,扫描,1.5",
        f"{HEADER}1770177296500,扫描,1.5",
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == [HistoryRow(AT, "扫描", 1.5)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{ISO},scan,soon", "duration_s is 'soon'"),
        (f"{ISO},scan,-1", "duration_s is '-1'"),
        (f"{ISO},scan,nan", "duration_s is 'nan'"),
        (f'{ISO},scan,"1,500"', "thousands"),
        (f"{ISO},,1", "task is empty"),
        (
            "01/02/2026,scan,1",
            "started_at is '01/02/2026'.*--date-order dmy for 2026-02-01 or --date-order mdy for 2026-01-02",
        ),
        (f"{ISO},scan", "it has 2 cells"),
        (f"{ISO},scan,1,5", "it has 4 cells"),
        (f'{ISO},"scan,1', "quotes"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, line, message):
    with pytest.raises(ValueError, match=f"line 5: .*{message}"):
        read(f'{HEADER}{ISO},"two\nlines",1\n\n{line}\n{ISO},,\n')


def test_lines_are_counted_across_batches(read):
    with pytest.raises(ValueError, match="line 20002: "):
        read(HEADER + f"{ISO},scan,1\n" * 20_000 + f"{ISO},scan,x\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("started_at,task\n", "line 1: the header lacks duration_s"),
        ("started_at,task,task,duration_s\n", "task appears twice"),
        (f"started_at;task;duration_s\n{ISO};scan;71.621\n", "line 2: .*--decimal"),
        (f"{HEADER}46057.16,scan,1\n", "line 2: .*day number"),
        (f"started_at,task,duration_s,outcome\n{ISO},scan,1,fine\n", "line 2: outcome is 'fine'"),
        (HEADER.encode("utf-16-le"), "--encoding utf-16-le"),
        (b"PK\x03\x04 a workbook", "save the sheet as CSV"),
        ("```csv\n" + HEADER, "code fence"),
        (gzip.compress((HEADER + f"{ISO},scan,1\n").encode(), mtime=0)[:-6], "cut short"),
        ('{\n"data": [\n}', "line 3: it is not valid JSON"),
        ('{"resourceSpans": []}\n\n{"resourceSpans"\n', "line 3: it is not valid JSON"),
        ('{"name": "package"}', "expected Jaeger JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def jaeger_span(name, **tags):
    tags = [{"key": key, "value": value} for key, value in tags.items()]
    return {"spanID": name, "operationName": name, "startTime": int(AT * 1e6), "duration": 1_500_000, "tags": tags}


def otlp(name, status=None, **tags):
    span = {
        "name": name,
        "startTimeUnixNano": "1770177296500000000",
        "endTimeUnixNano": "1770177298000000000",
        "status": status or {},
        "attributes": [{"key": key, "value": {"stringValue": value}} for key, value in tags.items()],
    }
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


@pytest.mark.parametrize("indent", [None, 2])
def test_jaeger_spans_become_rows(read, indent):
    document = {"data": [{"spans": [jaeger_span("GET /"), jaeger_span("query", error=True)]}]}
    assert read(json.dumps(document, indent=indent)) == [
        HistoryRow(AT, "GET /", 1.5),
        (AT, "query", 1.5, "error", *HistoryRow(0, "", 0)[4:]),
    ]


def test_a_bad_span_is_named_by_its_line(read):
    text = json.dumps({"data": [{"spans": [jaeger_span("a"), jaeger_span("b") | {"duration": -1}]}]}, indent=1)
    with pytest.raises(ValueError, match=r"line 13: span b .* lasts"):
        read(text)


def test_otlp_lines_and_our_own_outcomes(read):
    documents = [
        otlp("GET /", {"code": 2}),
        otlp("fetch", {"code": 2}, **{"error.type": "ReadTimeout"}),
        otlp("execute_tool lint", **{"agentguard.outcome": "ok"}),
        otlp("execute_tool lint", **{"agentguard.outcome": "replayed"}),
        otlp("execute_tool lint", {"code": 2}, **{"agentguard.outcome": "timeout"}),
        {"result": otlp("execute_tool lint", **{"agentguard.outcome": "degraded"})},
    ]
    rows = read("\n".join(map(json.dumps, documents)))
    assert {(row.started_at, row.duration) for row in rows} == {(AT, 1.5)}
    assert [(row.task, row.outcome) for row in rows] == [
        ("GET /", "error"),
        ("fetch", "timeout"),
        ("lint", "ok"),
        ("lint", "timeout"),
        ("lint", "cancelled"),
    ]


def test_a_json_document_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(traces, "LARGEST_DOCUMENT", 100)
    with pytest.raises(ValueError, match="use JSON lines"):
        read(json.dumps(otlp("a"), indent=1))
