import os
import subprocess
from pathlib import Path

from tests.isolation.processes import python

ROOT = Path(__file__).parents[2]


def test_mixed_timeouts_leave_nothing_behind(tmp_path):
    # In a process of its own, where no other test's threads and workers come and go.
    code = """
        import asyncio
        from benchmarks.hangs import count_leaks

        leaks = asyncio.run(count_leaks(300))
        assert len(leaks.timeouts) == 9, leaks
        assert (leaks.after, leaks.answers) == (leaks.before, 8), leaks
    """
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run(python(code), cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert list(tmp_path.iterdir()) == []
