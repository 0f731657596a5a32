import dataclasses
import os
import shutil
import signal

import pytest

pytest_plugins = ["tests.both_styles"]

# Set before any of these packages is imported: otherwise they call out.
os.environ.update(
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    OPENAI_AGENTS_DISABLE_TRACING="true",
    LANGSMITH_TRACING="false",
    ORT_DISABLE_TELEMETRY="1",
    PYRIGHT_PYTHON_IGNORE_WARNINGS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_folder_and_settings(tmp_path, monkeypatch):
    """Each test has its own working folder, hence its own default store."""
    from agentguard._base.settings import settings
    from agentguard._stores.urls import forget_default

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AGENTGUARD_STORE", raising=False)
    forget_default()
    before = dataclasses.replace(settings)
    yield
    for field in dataclasses.fields(settings):
        setattr(settings, field.name, getattr(before, field.name))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def program():
    """Find a program on PATH. A missing one skips the test, except in CI."""

    def find(name):
        path = shutil.which(name)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find


@pytest.fixture
def events():
    """The events emitted during the test."""
    from agentguard import subscribe

    seen = []
    with subscribe(seen.append):
        yield seen


@pytest.fixture
def spans(monkeypatch):
    """A function that lists the spans ended so far. The provider is gone again after the test."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans
