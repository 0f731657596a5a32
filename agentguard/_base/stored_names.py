"""The names under which our own steps and classes are saved.

A call's id holds its function's module and name, and a saved value holds its class's. Were these to follow the source,
moving a file would make a resumed run repeat its effects. So they stay as release 0.1.0 had them, wherever the code is.
"""

_RELEASED = {
    "_errors": "AgentGuardError BreakerOpen BudgetExceeded CheckpointError CorruptData MissingExtra ModelError "
    "NotPerformed OutcomeUnknown OutputTooLarge RunLocked StoreError TooManyStrays WorkerDied",
    "agents.models": "_ask_model _first_setup _setup_identity",
    "agents.tools": "NoResult _run_tool",
    "agents.turns": "Turn",
    "budgets.protocols": "Eta",
    "budgets.timings": "Timing",
    "cli.scan": "_step_for.<locals>.run_command",
    "cli.scan_output": "Output",
    "isolation.commands": "run_process",
    "prediction.estimate": "Estimate",
    "prediction.history.importing": "Imported",
    "prediction.history.rows": "HistoryRow",
    "prediction.history.summaries": "TaskSummary",
    "prediction.learned": "Learned",
    "prediction.live.status": "ModelUpdate StoreState",
    "prediction.promises": "Promise",
    "prediction.replay": "Report",
    "runs": "CallInfo RunInfo SessionInfo",
    "scheduling.plan": "PlanResult",
    "steps.scan": "ScanResult scan",
    "stores.protocol": "RunEntry",
}
_MODULE_OF = {name: f"agentguard.{module}" for module, names in _RELEASED.items() for name in names.split()}


def stored_module(module: str, qualname: str) -> str:
    """The module to save for a function or class. Ours are saved by name alone, so that name must not change."""
    if module.partition(".")[0] != "agentguard":
        return module
    return _MODULE_OF.get(qualname, "agentguard")
