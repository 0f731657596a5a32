"""Real workers, with Redis as broker, result backend and store."""

import importlib
import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress

import pytest

from tests.stores.servers import running_durable_redis
from tests.support import ROOT

MODULE = "tests.celery.worker_app"


@pytest.fixture(scope="session")
def broker_port(program):
    program("redis-server")
    with running_durable_redis() as port:
        yield port


@contextmanager
def deployment(port, folder, backend=None):
    """The module of tasks, with a queue of its own. Its ``start_worker`` starts one."""
    url, workers = f"redis://127.0.0.1:{port}/0", []
    settings = {"TEST_REDIS": url, "TEST_BACKEND": backend or url, "TEST_FOLDER": str(folder)}

    def start_worker(*options, **variables):
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "-l", "critical"]
        command = [sys.executable, "-m", "celery", "-q", "-A", MODULE, "worker", "-c", "2", "-n", uuid.uuid4().hex]
        environment = {**os.environ, **settings, "PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1", **variables}
        workers.append(subprocess.Popen([*command, *quiet, *options], env=environment, start_new_session=True))
        return workers[-1]

    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        tasks = importlib.import_module(MODULE)
        del sys.modules[MODULE]
    tasks.start_worker = start_worker
    try:
        yield tasks
    finally:
        for worker in workers:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()


@pytest.fixture
def deploy(broker_port, tmp_path):
    return lambda backend=None: deployment(broker_port, tmp_path, backend)


@pytest.fixture(scope="session")
def shared_deployment(broker_port, tmp_path_factory):
    with deployment(broker_port, tmp_path_factory.mktemp("celery")) as tasks:
        tasks.start_worker()
        tasks.look.delay().get(90)
        yield tasks


@pytest.fixture
def tasks(shared_deployment):
    """The module of tasks, with a prefork worker that is ready and an empty log."""
    (shared_deployment.FOLDER / "log").write_text("")
    return shared_deployment
