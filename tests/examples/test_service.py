import collections
import re
import subprocess
import sys

from tests.support import ROOT


def test_the_service_shows_progress_a_shared_limit_a_killed_worker_a_cancel_and_an_approval(program):
    program("redis-server")
    command = [sys.executable, ROOT / "docs/examples/service.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=170).stdout

    def states(site):
        return re.findall(rf"^celery-{site}.example: (\w+)", output, re.MULTILINE)

    assert states("small") == ["running", "interrupted", "waiting", "finished"]
    assert states("big") == ["running", "running", "cancelled", "cancelled"]
    assert re.search(r"celery-big.example: running, [1-9]\d* of 10000 pages", output)
    assert output.count("publishes") == output.split("Approve it.")[1].count("publishes small.example") == 1

    open_pages, killed, peak = collections.Counter(), None, 0
    for line in output.splitlines():
        if found := re.match(r"Kill worker (\d+)", line):
            killed = found[1]
        elif found := re.match(r"  worker (\d+) (opens|closes)", line):
            open_pages[found[1]] += 1 if found[2] == "opens" else -1
            peak = max(peak, sum(count for worker, count in open_pages.items() if worker != killed))
    assert (peak, len(open_pages)) == (3, 2)

    # Only the pages that were open, or not yet saved, when their worker died are checked again.
    opened = re.findall(r"opens (small\S+)", output)
    assert len(set(opened)) == 30 and len(opened) <= 30 + 6
