"""What earlier versions stored must still open."""

import json
import shutil

import pytest

from agentguard.stores import Append, open_store
from agentguard.stores.codec import decode, fingerprint, unseal
from tests.stores.samples import SAMPLES, TYPES, exact
from tests.stores.write_fixtures import FOLDER


def fixtures(pattern):
    paths = sorted(FOLDER.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@fixtures("values-*.json")
def test_stored_values_load_and_keep_their_fingerprints(path):
    for name, stored in json.loads(path.read_text()).items():
        assert exact(decode(unseal(bytes.fromhex(stored["record"]), 7), TYPES)) == exact(SAMPLES[name]), name
        assert fingerprint(SAMPLES[name]).hex() == stored["fingerprint"], name


@fixtures("store-*.sqlite")
def test_a_stored_database_opens_and_goes_on(path):
    store = open_store(f"sqlite:///{shutil.copy(path, 'store.db')}")
    assert (store.entry("run").finished, store.get_blob("key")) == (True, b"blob")
    assert store.append([Append(store.acquire("run", "later", 60), 3, [b"d"])]) == [None]
    assert store.read("run") == [b"a", b"b", b"c", b"d"]
