"""Zipkin JSON, GNU parallel's job log, JUnit XML and JMeter CSV."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agentguard.prediction.history import HistoryRow, read_rows

AT = 1_742_202_300


def zipkin(span_id, **more):
    return {"traceId": "t", "id": span_id, "name": "get", "timestamp": AT * 10**6, "duration": 250_000} | more


@pytest.mark.parametrize(
    "save", [json.dumps, lambda spans: json.dumps([spans], indent=1), lambda spans: "\n".join(map(json.dumps, spans))]
)
def test_zipkin_spans(read, save):
    spans = [
        zipkin("1"),
        zipkin("1"),
        zipkin("2"),
        zipkin("2", shared=True, duration=200_000, tags={"error": ""}),
        zipkin("3", name=None, tags={"error.type": "ReadTimeout"}),
        {"traceId": "t", "id": "3", "tags": {"late": "yes"}},
    ]
    assert read(save(spans)) == [
        HistoryRow(AT, "get", 0.25),
        HistoryRow(AT, "get", 0.25),
        HistoryRow(AT, "get", 0.2, "error"),
        HistoryRow(AT, "unknown", 0.25, "timeout"),
    ]
    assert len(read.notes) == 2


def test_indented_documents_joined_end_to_end(read):
    assert len(read("".join(json.dumps([zipkin(span_id)], indent=1) + "\n" for span_id in "121"))) == 2


def test_a_span_in_the_wrong_unit_is_refused(read):
    with pytest.raises(ValueError, match=r"span 1 .*1980"):
        read(json.dumps([zipkin("1", timestamp=AT * 1000)]))


@pytest.mark.skipif(not (shutil.which("parallel") or os.environ.get("CI")), reason="GNU parallel is not installed")
def test_a_job_log_that_parallel_wrote(tmp_path):
    jobs = '"true" "a\tb"\nMODE=x /bin/false\nsleep 60\n'
    command = ["parallel", "--will-cite", "--timeout", "1", "--joblog", "jobs.log"]
    subprocess.run(command, input=jobs, text=True, capture_output=True, env=os.environ | {"HOME": str(tmp_path)})
    rows = {row.task: row for row in read_rows("jobs.log")}
    assert {task: row.outcome for task, row in rows.items()} == {"true": "ok", "false": "error", "sleep": "timeout"}
    assert 1 <= rows["sleep"].duration < 60


def test_a_job_log_that_a_spreadsheet_saved(read):
    text = f"Seq;Host;Starttime;JobRuntime;Send;Receive;Exitval;Signal;Command\n1;:;{AT},5;2,500;0;0;0;9;lint a.py\n"
    assert read(text) == [HistoryRow(AT + 0.5, "lint", 2.5, "cancelled")]
    assert read(text, columns={"task": "Command"})[0].task == "lint a.py"


def test_jmeter_samples_that_differ_only_in_their_thread_are_two_runs(read):
    text = (
        "timeStamp,elapsed,label,responseCode,responseMessage,threadName,success\n"
        f"{AT}000,120,home,200,OK,users 1-1,true\n"
        f"{AT}000,120,home,200,OK,users 1-2,true\n"
        f'{AT}000,30,"cart, full",500,"two\nlines",users 1-1,false\n'
        "2025/03/17 09:05:00.000,5000,pay,Non HTTP response code: java.net.SocketTimeoutException,,users 1-1,false\n"
    )
    home = HistoryRow(AT, "home", 0.12)
    assert read(text) == [home, home, HistoryRow(AT, "cart, full", 0.03, "error"), HistoryRow(AT, "pay", 5, "timeout")]


def test_a_junit_report_that_pytest_wrote():
    Path("test_it.py").write_text(
        "import pytest, time\n"
        "def test_good(): time.sleep(0.02)\n"
        "def test_bad(): assert dict(timeout=3) == {}\n"
        "def test_skipped(): pytest.skip()\n"
        "@pytest.mark.timeout(0.05)\n"
        "def test_hung(): time.sleep(60)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "--junitxml", "report.xml", "test_it.py"]
    subprocess.run(command, capture_output=True, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    good, bad, hung = read_rows("report.xml")
    assert (good.task, good.outcome, bad.outcome, hung.outcome) == ("test_it.test_good", "ok", "error", "timeout")
    assert good.duration >= 0.02 and bad.started_at == good.started_at + good.duration


def test_junit_suites_nest_and_pass_their_time_on(read):
    suite = """<testsuite timestamp="2025-03-17T09:05:00"><testsuite name="inner">
        <testcase classname="Cart" name="adds" time="1,234.5"><system-out>\x1b[32mfine</system-out></testcase>
        <testcase name="pays" time="2"><error type="org.junit.runners.model.TestTimedOutException"/></testcase>
        <testcase name="untimed"/>
    </testsuite></testsuite>"""
    rows = read(f'\n<?xml version="1.0" encoding="UTF-8"?><testsuites>{suite}{suite}</testsuites>'.encode("utf-16"))
    assert rows == [HistoryRow(AT, "Cart.adds", 1234.5), HistoryRow(AT + 1234.5, "pays", 2, "timeout")]


def test_a_report_with_no_timestamp_is_dated_by_its_file():
    Path("report.xml").write_text('<testsuite><testcase name="a" time="0,5"/></testsuite>')
    os.utime("report.xml", (AT, AT))
    assert list(read_rows("report.xml")) == [HistoryRow(AT, "a", 0.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<testsuite>\n<testcase name="a" time="soon"/></testsuite>', "line 2: the time of a test is 'soon'"),
        ('<testsuite timestamp="1970-01-01T00:00:00"><testcase name="a" time="1"/></testsuite>', "timestamp.*1980"),
        ('<testsuite>\n<testcase name="a" time="1"/>', "line 2: it is not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite/>', "entities"),
        ('<testResults version="1.2"/>', "JMeter can save its results as CSV"),
        ("<testsuite>" * 101, "more than 100 levels"),
    ],
)
def test_bad_xml_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
