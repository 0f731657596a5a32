"""Record what this version stores, for later versions to open: python -m tests.stores.write_fixtures

Files that exist are left alone, and are never to be written again.
"""

import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from agentguard.stores import Append, open_store
from agentguard.stores.codec import encode, fingerprint, seal
from tests.stores.samples import SAMPLES, TYPES

FOLDER = Path(__file__).with_name("fixtures")


def write_values(path):
    stored = {
        name: {"record": seal(encode(value, TYPES), 7).hex(), "fingerprint": fingerprint(value).hex()}
        for name, value in SAMPLES.items()
    }
    path.write_text(json.dumps(stored, indent=1) + "\n")


def write_database(path):
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(f"sqlite:///{folder}/store.db")
        lease = store.acquire("run", "owner", 1)
        store.append([Append(lease, 0, [b"a"])])
        store.append([Append(lease, 1, [b"b", b"c"])])
        store.release(lease, finished=True)
        store.put_blob("key", b"blob")
        store.close()
        shutil.copy(f"{folder}/store.db", path)


def main():
    for write, name in [(write_values, "values-{}.json"), (write_database, "store-{}.sqlite")]:
        path = FOLDER / name.format(version("agentguard"))
        if not path.exists():
            write(path)


if __name__ == "__main__":
    main()
