import itertools
import queue
import threading

import pytest

import agentguard as ag
from agentguard._learning.cgroups import ControlGroups, Machine
from agentguard._learning.load import LoadSignal
from agentguard.prediction import live
from agentguard.testing import run
from tests.learning.helpers import sleeper, warm
from tests.support import eventually


def limits_under(*cases, most=6000):
    """Each case is a load and a priority. They meet the same history, and a floor that hides the predictor's noise."""

    async def main():
        timeout, limits = ag.learned(600, min=100, max=most), []
        await warm(timeout=timeout)
        for load, priority in cases:
            live.set_queue_depth("pool", load)
            limits.append(await sleeper(timeout=timeout, priority=priority)(10))
        return limits

    return run(main)


def test_load_widens_a_learned_limit_from_a_half_to_full():
    cases = [(load, 0) for load in (0, 0.5, 0.51, 0.725, 0.95, 1)]
    assert limits_under(*cases) == pytest.approx([100, 100, 101.11, 125, 150, 150], abs=0.01)


def test_higher_priority_gets_more_margin():
    normal, high, higher = limits_under((0, 0), (0, 1), (0, 10))
    assert normal < high < higher < 1.5 * normal


def test_low_priority_gets_longer_only_under_load():
    calm, calm_low, busy, busy_low = limits_under((0, 0), (0, -1), (1, 0), (1, -1))
    assert calm == calm_low and busy < busy_low


def test_widening_stays_within_max_and_leaves_numbers_and_the_default_alone():
    async def main():
        capped = await warm(timeout=ag.learned(110, min=100, max=110))
        live.set_queue_depth("pool", 1)
        return [await tool(1) for tool in (capped, sleeper("fixed", timeout=30), sleeper("new", default=40))]

    assert run(main) == [110, 30, 40]


def test_the_fullest_queue_counts_and_the_virtual_clock_sees_no_real_load():
    async def main():
        seen = [live.load()]
        for source, depth in [("a", 0.3), ("b", 7), ("b", 0), ("a", None)]:
            live.set_queue_depth(source, depth)
            seen.append(live.load())
        return seen

    assert run(main) == [0, 0.3, 1, 0.3, 0]


@pytest.fixture
def signal():
    """Of a machine whose CPU is at 1.0 and whose memory is at 0.5."""
    return LoadSignal(lambda: lambda: {"cpu": 1.0, "memory": 0.5}, interval=0.002)


def reaches(signal, load):
    eventually(lambda: signal.current(False) == pytest.approx(load))


def test_signals_are_weighted_over_those_available(signal):
    reaches(signal, 0.55 / 0.7)
    ag.configure(gpu_probe=lambda: 0.25)
    reaches(signal, 0.6 / 0.9)
    signal.set_queue_depth("pool", 1)
    assert signal.current(False) == pytest.approx(0.7)


def test_a_probe_that_fails_is_logged_once_and_left_out(signal, caplog):
    calls = []
    ag.configure(gpu_probe=lambda: calls.append(None) / 0)
    eventually(lambda: signal.current(False) == pytest.approx(0.55 / 0.7) and len(calls) > 20)
    assert caplog.text.count("a load signal cannot be read") == 1


def test_a_probe_that_hangs_holds_up_nothing(signal):
    released = threading.Event()
    ag.configure(gpu_probe=released.wait)
    reaches(signal, 0.55 / 0.7)
    released.set()


def test_sampling_ends_when_nobody_asks():
    samplers = queue.Queue()
    LoadSignal(lambda: samplers.put(threading.current_thread()) or dict, interval=0).current(False)
    sampler = samplers.get(timeout=60)
    sampler.join(60)
    assert not sampler.is_alive()


def test_the_real_machine_can_be_read():
    reading = Machine().read()
    assert reading["cpu"] >= 0 and 0 < reading["memory"] <= 1


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def groups(root):
    return ControlGroups(root, root / "membership", itertools.count().__next__)


def test_the_limits_of_cgroup_v2_count_also_when_an_ancestor_sets_them(tmp_path):
    write(
        tmp_path,
        {
            "membership": "0::/pod/app",
            "pod/app/cpu.max": "max 100000",
            "pod/app/memory.max": "max",
            "pod/cpu.max": "50000 100000",
            "pod/cpu.stat": "usage_usec 1000000\nuser_usec 5",
            "pod/memory.max": 1000,
            "pod/memory.current": 900,
            "pod/memory.stat": "anon 600\ninactive_file 200",
        },
    )
    container = groups(tmp_path)
    assert container.cpu_quota() == 0.5
    container.cpu()
    write(tmp_path, {"pod/cpu.stat": "usage_usec 1450000"})
    assert (container.cpu(), container.memory()) == pytest.approx((0.9, 0.7))


def test_the_limits_of_cgroup_v1_count_when_the_container_sees_its_group_as_the_root(tmp_path):
    write(
        tmp_path,
        {
            "membership": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "cpu/cpu.cfs_quota_us": 200000,
            "cpu/cpu.cfs_period_us": 100000,
            "cpuacct/cpuacct.usage": 0,
            "memory/memory.limit_in_bytes": 1000,
            "memory/memory.usage_in_bytes": 500,
            "memory/memory.stat": "total_inactive_file 100",
        },
    )
    container = groups(tmp_path)
    container.cpu()
    write(tmp_path, {"cpuacct/cpuacct.usage": 1_500_000_000})
    assert (container.cpu(), container.memory()) == pytest.approx((0.75, 0.4))


def test_without_cgroups_there_is_no_limit(tmp_path):
    assert (groups(tmp_path).cpu(), groups(tmp_path).memory()) == (0, 0)
