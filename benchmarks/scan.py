"""`agentguard scan` beside `parallel -k --joblog`, taking turns: python -m benchmarks.scan [--rounds N] [--large]"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINE = b"src/shop/orders.py:120:5: F841 local variable `total` is assigned to but never used\n"
JOBS = str(len(os.sched_getaffinity(0)))


def measure(command):
    """Seconds, peak MB, and the bytes printed."""
    with open("items", "rb") as items:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdin=items, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        counter = subprocess.run(["wc", "-c"], stdin=process.stdout, capture_output=True, check=True)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.stdout.close()
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command[:4]} exited with {process.returncode}")
    return seconds, usage.ru_maxrss / 1024, int(counter.stdout)


def compare(title, items, tool, target, rounds):
    Path("items").write_text("".join(f"{item}\n" for item in items))
    commands = {
        "ours": [sys.executable, "-m", "agentguard", "scan", "-j", JOBS, "--", tool],
        "parallel": ["parallel", "--will-cite", "-k", "--joblog", "joblog", "--tmpdir", ".", "-j", JOBS, tool],
    }
    samples = {name: [] for name in commands}
    for _ in range(rounds):
        shutil.rmtree(".agentguard", ignore_errors=True)
        for name, command in commands.items():
            samples[name].append(measure(command))
    if len({printed for runs in samples.values() for _, _, printed in runs}) != 1:
        raise SystemExit(f"{title}: the two did not print the same amount")
    ours, theirs = (statistics.median(seconds for seconds, _, _ in runs) for runs in samples.values())
    our_peak, their_peak = (max(peak for _, peak, _ in runs) for runs in samples.values())
    verdict = f"{target}" if ours / theirs <= target else f"{target}, missed"
    print(
        f"| {title} | {ours:.2f} s, {our_peak:.0f} MB | {theirs:.2f} s, {their_peak:.0f} MB "
        f"| {ours / theirs:.2f} | {verdict} |",
        flush=True,
    )


def files(count, size):
    # In pieces, since a child's peak memory starts from its parent's.
    with open("report", "wb") as report:
        while report.tell() < size:
            report.write(LINE * 10_000)
        report.truncate(size)
    # The size of a scanner's output is not that of its input, so the items are not what is printed.
    Path("show").write_text("#!/bin/sh\nexec cat report\n")
    Path("show").chmod(0o700)
    return range(count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--large", action="store_true", help="ten times the items and the output")
    options = parser.parse_args()
    if shutil.which("parallel") is None:
        parser.error("GNU parallel is not installed")
    scale = 10 if options.large else 1
    print("| Work | Ours | GNU parallel | Ours ÷ parallel | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder, contextlib.chdir(folder):
        compare(f"{1000 * scale:,} quick items", range(1000 * scale), "echo", 0.4, options.rounds)
        for count, size in ((40 * scale, 5_000_000), (1, 200_000_000 * scale)):
            title = f"{200 * scale:,} MB of output from {count} item{'s' * (count > 1)}"
            compare(title, files(count, size), "./show", 4, options.rounds)


if __name__ == "__main__":
    main()
