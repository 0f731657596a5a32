"""What users import: it stays where the docs have shown it, and it explains itself."""

import ast
import collections
import importlib
import inspect
import re

import pytest

import agentguard as ag
from tests.support import ROOT

RELEASED = {
    "agentguard": """AgentGuardError Breaker BreakerOpen Budget BudgetExceeded CheckpointError CorruptData MissingExtra
        ModelError NotPerformed OutcomeUnknown OutputTooLarge Predictor RunLocked ScanResult Step StoreError
        TooManyStrays WorkerDied budget check cleanup configure detached events export_traces heartbeat idempotency_key
        last_partial learned needs_extra register_type remaining resumable run_process scan step stray_threads
        subscribe agents http runs scheduling stores testing""",
    "agentguard.agents": "AgentGuard Form GuardOptions ModelStream NoResult Turn abandonable in_thread",
    "agentguard.budgets": "Budget Eta Timing beat child_environment current_budget",
    "agentguard.events": """Alert BreakerChanged Degraded Drift Event LoopBlocked Overrun Retry SlaRisk Slow Stray
        Timeout""",
    "agentguard.http": "BudgetMiddleware budget_hidden guard",
    "agentguard.prediction.history": "HistoryRow Table export_csv history_for import_file read_rows summarize",
    "agentguard.prediction.history.files": "read_rows",
    "agentguard.prediction.history.rows": "HistoryRow",
    "agentguard.prediction.live": "flush load refresh set_queue_depth state update_model",
    "agentguard.prediction.replay": "replay",
    "agentguard.runs": """CallInfo Run RunEntry RunInfo SessionInfo acted_on delete_run in_run inspect_run list_runs
        note prune_runs settle""",
    "agentguard.scheduling": "Plan PlanResult Pool Promise current_promise promise promise_scan",
    "agentguard.stores": """Address Append CorruptData Lease RunEntry RunLocked Store StoreError default_url lease_void
        open_store records_missing run_held wrong_position""",
    "agentguard.stores.codec": "KnownTypes decode encode fingerprint register_type seal unseal",
    "agentguard.stores.conformance": "StoreConformance",
    "agentguard.telemetry": "continue_trace flush_traces trace_headers",
    "agentguard.testing": "run",
    "agentguard_celery": "Guard",
    "agentguard_langchain": "Guard",
    "agentguard_mcp": "guard client_middleware",
    "agentguard_openai_agents": "guard",
    "agentguard_pydantic_ai": "Guard",
}
PACKAGE = ROOT / "agentguard"
PUBLIC_MODULES = [
    *(
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(PACKAGE.rglob("*.py"))
        if not any(part.startswith("_") and part != "__init__.py" for part in path.relative_to(PACKAGE).parts)
    ),
    *sorted(path.name for path in ROOT.glob("plugins/agentguard_*")),
]


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_is_where_it_was(module):
    found = importlib.import_module(module)
    assert [name for name in RELEASED[module].split() if not hasattr(found, name)] == []


def callables(module):
    """Each public function and class, and the methods that those classes define."""
    for name in getattr(module, "__all__", ()):
        value = getattr(module, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            yield name, value
        for member, method in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(method) and not member.startswith(("_", "test_")):
                yield f"{name}.{member}", getattr(value, member)


def unexplained(name, value):
    text = inspect.getdoc(value) or ""
    if not text or text.startswith(f"{value.__name__}("):  # A dataclass makes that one up.
        return ["its purpose"]
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    if not inspect.isfunction(function) or function.__code__.co_filename.startswith("<") or name in ERRORS:
        return []  # Records and errors list attributes, not parameters.
    if getattr(value, "_is_protocol", False) or function.__module__.partition(".")[0] == "typing":
        return []
    parameters = set(inspect.signature(function).parameters) - {"self"}
    return sorted(each for each in parameters if not re.search(rf"\b{each}\b", text) and "**options" not in text)


ERRORS = {
    name for name in ag.__all__ if inspect.isclass(getattr(ag, name)) and issubclass(getattr(ag, name), Exception)
}


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_every_public_name_explains_itself_and_its_parameters(module):
    gaps = {name: unexplained(name, value) for name, value in callables(importlib.import_module(module))}
    assert {name: missing for name, missing in gaps.items() if missing} == {}


def test_steps_options_stand_in_its_signature():
    parameters = inspect.signature(ag.step).parameters
    assert parameters.keys() - {"function"} == ag.steps.StepOptions.__annotations__.keys()
    assert all(each.default is not each.empty for each in parameters.values())


def test_the_reference_covers_every_public_module():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
    repeated = {"agentguard.prediction", "agentguard.prediction.history.files", "agentguard.prediction.history.rows"}
    loaded_by_name = {f"agentguard_{name}" for name in ("dashboard", "postgres", "redis", "s3")}
    assert set(PUBLIC_MODULES) - repeated - loaded_by_name <= listed


def test_examples_import_nothing_private():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/examples/*.py")]:
        if path.name != "architecture.md":
            assert not re.search(r"agentguard\._|from agentguard import _", path.read_text()), path


def test_no_class_name_is_used_for_two_things():
    names = collections.Counter(
        node.name
        for path in PACKAGE.rglob("*.py")
        if "sync" not in path.relative_to(PACKAGE).parts  # The blocking forms share their names on purpose.
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []
