import os
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

import agentguard as ag
from tests.isolation.processes import python, started_script, until_ready
from tests.support import eventually

pytestmark = pytest.mark.anyio

MB = 1 << 20


@pytest.fixture(autouse=True)
def bubblewrap(program):
    program("bwrap")


async def sandboxed(command, **limits):
    with ag.budget(120):
        return await ag.run_process(command, sandbox=ag.Sandbox(**limits))


def marked(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if mark in " ".join(each.info["cmdline"] or ())]


async def test_input_output_environment_and_exit_code_pass_through():
    Path("work").mkdir()
    Path("work/file").write_text("content ")
    command = "cat file -; echo $GREETING >&2; exit 1"
    done = await ag.run_process(command, input=b"input", cwd="work", env={"GREETING": "hi"}, sandbox=ag.Sandbox())
    assert (done.args, done.returncode, done.stdout, done.stderr) == (command, 1, b"content input", b"hi\n")


async def test_only_what_is_writable_can_be_changed():
    for name in ("out", "kept"):
        Path(name).mkdir()
    Path("log").touch()
    places = ["out/new", "log", "kept/new", "new", "/dev/new", "/run/new"]
    command = ["sh", "-c", "for place; do touch $place 2>&- && echo $place; done", "-", *places]
    assert (await sandboxed(command, writable=["out", Path("log")])).stdout.split() == [b"out/new", b"log"]
    assert sorted(map(str, Path().rglob("*"))) == ["kept", "log", "out", "out/new"]


async def test_the_rest_is_read_only_it_has_no_capabilities_and_run_is_empty():
    code = """
        import os
        print(bool(os.statvfs("/usr").f_flag & os.ST_RDONLY), os.listdir("/run"))
        print(*{line.split()[1] for line in open("/proc/self/status") if line.startswith(("CapEff", "CapPrm"))})
    """
    assert (await sandboxed(python(code))).stdout == b"True []\n0000000000000000\n"


async def test_its_temporary_folder_is_its_own():
    name = f"/tmp/{uuid.uuid4().hex}"
    done = await sandboxed(f"echo private > {name}; cat {name}; mktemp")
    assert done.stdout.startswith(b"private\n/tmp/")
    assert not Path(name).exists()
    assert not Path(done.stdout.split()[1].decode()).exists()


async def test_it_has_a_temporary_folder_also_when_it_works_in_tmp():
    assert (await ag.run_process(["mktemp"], cwd="/tmp", sandbox=ag.Sandbox())).returncode == 0


async def test_a_program_its_environment_and_its_arguments_stay_readable(tmp_path_factory):
    elsewhere, data = tmp_path_factory.mktemp("elsewhere"), tmp_path_factory.mktemp("data") / "file"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", elsewhere], check=True)
    next(elsewhere.glob("lib/*/site-packages")).joinpath("tool.py").write_text(
        "print(open(__import__('sys').argv[1]).read())"
    )
    data.write_text("read")
    assert (await sandboxed([elsewhere / "bin/python", "-m", "tool", data])).stdout == b"read\n"
    assert (await sandboxed(f"cat {os.path.relpath(data)}")).stdout == b"read"
    assert (await sandboxed(python("import agentguard; print(agentguard.remaining() < 121)"))).stdout == b"True\n"


@pytest.mark.parametrize("network", [False, True])
async def test_the_network_is_out_of_reach_unless_allowed(network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; print(socket.socket().connect_ex({server.getsockname()}) == 0)"
        assert (await sandboxed(python(code), network=network)).stdout == f"{network}\n".encode()


HOLD = "import time; held = b'x' * ({} << 20); time.sleep({})"


@pytest.mark.parametrize(
    "command",
    [
        python(HOLD.format(150, 600)),
        " & ".join([f'setsid {sys.executable} -c "{HOLD.format(35, 600)}"'] * 3) + " & wait",
        f'head -c {60 * MB} /dev/zero > /tmp/file; {sys.executable} -c "{HOLD.format(50, 600)}"',
        f"head -c {60 * MB} /dev/zero | tee /tmp/file > /dev/shm/file; sleep 600",
    ],
    ids=["one process", "several", "memory and a file", "two folders"],
)
async def test_memory_bounds_the_whole_tree_and_its_temporary_files(command):
    done = await sandboxed(command, memory=100 * MB)
    assert done.returncode == -signal.SIGKILL
    assert b"memory limit of 104,857,600 bytes" in done.stderr


async def test_address_space_and_pages_shared_by_forks_do_not_count_against_memory():
    code = """
        import mmap, os, time
        reserved = mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE, 0)
        held = b"x" * (50 << 20)
        os.fork(), os.fork()
        time.sleep(0.3)
    """
    assert (await sandboxed(python(code), memory=100 * MB)).returncode == 0


@pytest.mark.parametrize("command", ["while :; do :; done", "while :; do seq 300000 >/dev/null; done"])
async def test_cpu_time_is_bounded_over_all_its_processes(command):
    done = await sandboxed(command, cpu_seconds=0.1)
    assert done.returncode == -signal.SIGKILL
    assert b"CPU limit of 0.1 s" in done.stderr


async def test_waiting_uses_no_cpu_time():
    assert (await sandboxed(["sleep", "0.4"], cpu_seconds=0.2)).returncode == 0


async def test_nothing_is_left_after_a_timeout_or_an_exit():
    mark = f"600.{os.getpid()}"
    daemon = f"(env -i setsid sleep {mark} >&- 2>&- &)"
    with pytest.raises(ag.BudgetExceeded) as caught, until_ready():
        await sandboxed(f"trap '' TERM; mktemp; {daemon}; echo ready; sleep {mark}")
    assert marked(mark) == []
    assert not Path(caught.value.partial.split()[0].decode()).exists()
    assert (await sandboxed(daemon)).returncode == 0
    assert marked(mark) == []


def test_nothing_is_left_when_the_caller_is_killed():
    mark = f"601.{os.getpid()}"
    with started_script(f"asyncio.run(ag.run_process(['sleep', '{mark}'], sandbox=ag.Sandbox()))"):
        eventually(lambda: any(each.info["cmdline"][0] == "sleep" for each in marked(mark)))
    eventually(lambda: not marked(mark))


async def test_without_bubblewrap_nothing_runs(monkeypatch):
    monkeypatch.setenv("PATH", os.getcwd())
    with pytest.raises(FileNotFoundError, match="bubblewrap"):
        await sandboxed(": > ran", writable=["."])
    assert not Path("ran").exists()


async def test_a_command_that_cannot_start_is_an_error_and_not_an_exit_code():
    Path("broken").write_text("#!/no/such/interpreter\n")
    Path("broken").chmod(0o700)
    with pytest.raises(OSError, match=r"could not start.*broken"):
        await sandboxed(["./broken"])
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        await sandboxed(["no-such-program"])
    with pytest.raises(FileNotFoundError, match="no-such-folder"):
        await sandboxed(["true"], writable=["no-such-folder"])


@pytest.mark.parametrize(
    "option", [{"memory": 0}, {"memory": "1G"}, {"cpu_seconds": -1}, {"network": "no"}, {"writable": "out"}]
)
def test_a_bad_limit_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        ag.Sandbox(**option)
