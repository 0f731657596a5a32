"""Runs in every state that 0.1.0 could leave, and a copy of what each store then holds.

Run with the release installed, this writes the fixtures: python -m tests.stores.released_runs
Files that exist are left alone, and are never to be written again.
"""

import asyncio
import base64
import contextlib
import json
import os
import sqlite3
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path

import agentguard as ag
from agentguard.stores import open_store
from tests.stores import servers

FOLDER = Path(__file__).with_name("fixtures")
ran = []


class Killed(BaseException):
    pass


def named(function):
    function.__module__ = "depot"  # Part of a call's identity, which must not depend on how this file is loaded.
    return function


@ag.step(idempotent=True)
@named
async def weigh(parcel: int) -> bytes:
    ran.append("weigh")
    return bytes([parcel]) * 40_000  # Two of these fill a segment of the S3 store.


@ag.step
@named
async def ship(parcel: int, lost: bool) -> str:
    ran.append("ship")
    if lost:
        raise ConnectionResetError
    return f"shipped {parcel}"


async def session(run_id, store, *, first=False):
    async with ag.resumable(run_id, store=store):
        weights = [len(await weigh(parcel)) for parcel in range(3)]
        receipt = await ship(7, run_id == "unsettled")
        if first and run_id == "failed":
            raise ValueError("no label")
        if first and run_id == "interrupted":
            raise Killed
        return weights, receipt


RUN_IDS = ("finished", "failed", "interrupted", "unsettled")


def fill(url):
    for run_id in RUN_IDS:
        with contextlib.suppress(Killed, ValueError, ConnectionResetError):
            asyncio.run(session(run_id, url, first=True))
    open_store(url).put_blob("models/a key", b"blob")
    open_store(url).close()


def squeeze(data):
    return base64.b64encode(zlib.compress(data)).decode()


def unsqueeze(text):
    return zlib.decompress(base64.b64decode(text))


def copy_of_sqlite():
    with tempfile.TemporaryDirectory() as folder:
        fill(f"sqlite:///{folder}/store.db")
        with contextlib.closing(sqlite3.connect(f"{folder}/store.db")) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return {"store.db": squeeze(Path(folder, "store.db").read_bytes())}


def copy_of_redis():
    import redis

    with servers.running_redis() as port:
        fill(f"redis://127.0.0.1:{port}")
        client = redis.Redis("127.0.0.1", port)
        return {key.decode().removeprefix("agentguard:"): squeeze(client.dump(key)) for key in sorted(client.keys())}


def s3_client(endpoint):
    import botocore.session

    return botocore.session.get_session().create_client("s3", endpoint_url=endpoint)


def copy_of_s3():
    os.environ.update(servers.AWS_ENVIRONMENT)
    with servers.running_s3() as port:
        fill(f"s3://{servers.BUCKET}?endpoint_url=http://127.0.0.1:{port}")
        client = s3_client(f"http://127.0.0.1:{port}")
        keys = [item["Key"] for item in client.list_objects_v2(Bucket=servers.BUCKET)["Contents"]]
        return {key: squeeze(client.get_object(Bucket=servers.BUCKET, Key=key)["Body"].read()) for key in keys}


def main():
    path = FOLDER / f"runs-{version('agentguard')}.json"
    if not path.exists():
        copies = {"sqlite": copy_of_sqlite(), "redis": copy_of_redis(), "s3": copy_of_s3()}
        path.write_text(json.dumps(copies, indent=1) + "\n")
    os._exit(0)  # History would be flushed to servers that are gone.


if __name__ == "__main__":
    main()
