import os
import traceback

import pytest

from agentguard.stores import default_url, open_store
from tests.stores.processes import python


def test_the_default_store_is_under_the_working_folder_unless_the_environment_names_one(tmp_path, monkeypatch):
    assert open_store().url == default_url() == f"sqlite:///{tmp_path}/.agentguard/store.db"
    monkeypatch.setenv("AGENTGUARD_STORE", "memory://from-environment")
    assert open_store() is open_store("memory://from-environment")


def test_one_place_is_one_store(tmp_path, monkeypatch):
    store = open_store("sqlite:///a.db")
    assert store is open_store(f"sqlite:///{tmp_path}/b/../a.db") is open_store(store) is open_store(store.url)
    monkeypatch.chdir(tmp_path.parent)
    assert open_store("sqlite:///a.db") is not store
    assert open_store("memory://a") is open_store("memory://a") is not open_store("memory://b")


def test_opening_creates_nothing():
    open_store()
    open_store("sqlite:///folder/a.db")
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("runs.db", "put sqlite:/// before its path"),
        ("", "must be a URL"),
        ("sqlite://runs.db", "sqlite:///relative.db"),
        ("sqlite:///", "must name a SQLite file"),
        ("sqlite:///:memory:", "use memory://"),
        ("mysql://me:hunter2@127.0.0.1/db", "unknown scheme 'mysql'.*redis"),
        ("me:hunter2@127.0.0.1", "must be a URL"),
        ("redis://me:hunter2/x@127.0.0.1", "percent-encode"),
        ("redis://me:12/hunter2@127.0.0.1", "percent-encode"),
        ("redis://me:#hunter2@127.0.0.1", "percent-encode"),
        ("redis://me:[hunter2]@127.0.0.1", "not a valid URL"),
        ("redis://me:hunter2", "check its port"),
        ("redis://127.0.0.1/hunter2", "database as a number"),
        ("redis://127.0.0.1?hunter2", "unknown option"),
        ("redis://127.0.0.1?timeout=hunter2", "timeout must be a number of seconds"),
        ("redis://127.0.0.1?ssl_ca_certs=a", "rediss://"),
        ("s3://", "must name a bucket"),
        ("s3://key:hunter2@bucket", "AWS_ACCESS_KEY_ID"),
        ("s3://bucket?endpoint_url=http://key:hunter2%40127.0.0.1", "AWS_ACCESS_KEY_ID"),
        ("s3://bucket?endpoint_url=127.0.0.1", "http://"),
    ],
)
def test_a_bad_url_is_explained_and_not_repeated(url, message):
    with pytest.raises(ValueError, match=message) as refusal:
        open_store(url)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))
    assert refusal.value.__context__ is None


def test_what_is_neither_a_url_nor_a_store_is_refused(tmp_path):
    with pytest.raises(TypeError, match="store must be a Store or a URL"):
        open_store(tmp_path)


@pytest.mark.parametrize(("extra", "package"), [("redis", "redis"), ("s3", "aiobotocore")])
def test_a_missing_extra_is_named(extra, package):
    code = f"""
        import sys
        sys.modules["{package}"] = None
        from agentguard import MissingExtra
        from agentguard.stores import open_store
        try:
            open_store("{extra}://127.0.0.1")
        except MissingExtra as error:
            print(error)
    """
    assert f"'{extra}' extra" in python(code)
