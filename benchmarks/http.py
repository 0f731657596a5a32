"""A guarded HTTP client beside a bare one, against a loopback server in another process.

Run as ``python -m benchmarks.http``. Times are the client's CPU time per request, in interleaved rounds; the ratio
is the median of the rounds' ratios. Loopback has no latency, so this is the worst case for the guard.
"""

import argparse
import asyncio
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress

import httpx
import httpx2
import requests

import agentguard as ag
from agentguard.http import guard

# name: (path, requests in a round)
BODIES = {"100 B": ("/small", 30), "10 MB": ("/large", 1), "1,000 chunks": ("/chunks", 2)}
_OK = b"HTTP/1.1 200 OK\r\n"


def serve() -> None:
    answers = {
        b"/small": _OK + b"content-length: 100\r\n\r\n" + bytes(100),
        b"/large": _OK + b"content-length: 10000000\r\n\r\n" + bytes(10_000_000),
        b"/chunks": _OK
        + b"transfer-encoding: chunked\r\n\r\n"
        + (b"64\r\n" + bytes(100) + b"\r\n") * 1000
        + b"0\r\n\r\n",
    }

    def answer(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while request := connection.recv(65536):
                connection.sendall(answers[request.split()[1]])

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()


async def cpu_seconds(client, url: str, count: int) -> float:
    with ag.budget(600):
        began = time.process_time()
        for _ in range(count):
            response = client.get(url)
            if asyncio.iscoroutine(response):
                await response
        return (time.process_time() - began) / count


def new_client(kind):
    if kind is not requests.Session:
        return kind(trust_env=False)
    session = kind()
    session.trust_env = False
    return session


async def compare(kind, base_url: str, rounds: int) -> None:
    bare, guarded = new_client(kind), guard(new_client(kind))
    for body, (path, count) in BODIES.items():
        times = {bare: [], guarded: []}
        for turn in range(rounds):
            for client in (bare, guarded) if turn % 2 else (guarded, bare):
                times[client].append(await cpu_seconds(client, base_url + path, count))
        ratio = statistics.median(ours / theirs for ours, theirs in zip(times[guarded], times[bare], strict=True))
        theirs, ours = (statistics.median(times[client]) * 1e6 for client in (bare, guarded))
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        print(f"{name:20}{body:14}{theirs:>10,.0f}{ours:>12,.0f}{ratio:>8.2f}")
    for client in (bare, guarded):
        await client.aclose() if hasattr(client, "aclose") else client.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--shared", help="not used")
    rounds = parser.parse_args().rounds
    command = [sys.executable, "-c", "from benchmarks.http import serve; serve()"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            base_url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            print(f"{'client':20}{'body':14}{'bare µs':>10}{'guarded µs':>12}{'ratio':>8}")
            for kind in (httpx.AsyncClient, httpx2.AsyncClient, httpx.Client, httpx2.Client, requests.Session):
                comparison = compare(kind, base_url, rounds)
                if hasattr(kind, "aclose"):
                    asyncio.run(comparison)
                else:
                    with suppress(StopIteration):
                        comparison.send(None)  # It never waits, so it needs no event loop.
        finally:
            server.kill()


if __name__ == "__main__":
    main()
