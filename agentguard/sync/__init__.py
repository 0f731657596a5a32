"""The same names as ``agentguard``, for code with no event loop: ``from agentguard import sync as ag``.

``step``, ``scan``, ``run_process``, ``wait_for`` and ``sleep`` block, and so do the guard in ``sync.agents`` and the
plans in ``sync.scheduling``. Every other name is the very object that ``agentguard`` has.
"""

import importlib
from typing import TYPE_CHECKING

import agentguard
from agentguard._blocking.functions import driven, with_own_loop
from agentguard._blocking.scan import scan as scan
from agentguard._blocking.steps import step as step
from agentguard._isolation import command
from agentguard._runs import waits

if TYPE_CHECKING:
    from agentguard import (  # noqa: I001 - it would be split into one statement for each name
        AgentGuardError as AgentGuardError,
        Breaker as Breaker,
        BreakerOpen as BreakerOpen,
        Budget as Budget,
        BudgetExceeded as BudgetExceeded,
        CheckpointError as CheckpointError,
        CorruptData as CorruptData,
        MissingExtra as MissingExtra,
        ModelError as ModelError,
        NotPerformed as NotPerformed,
        OutcomeUnknown as OutcomeUnknown,
        OutputTooLarge as OutputTooLarge,
        Predictor as Predictor,
        RunCancelled as RunCancelled,
        RunLocked as RunLocked,
        Sandbox as Sandbox,
        ScanResult as ScanResult,
        SpendExceeded as SpendExceeded,
        Step as Step,
        StoreError as StoreError,
        TooManyStrays as TooManyStrays,
        WorkerDied as WorkerDied,
        branch as branch,
        budget as budget,
        check as check,
        cleanup as cleanup,
        configure as configure,
        detached as detached,
        events as events,
        export_traces as export_traces,
        heartbeat as heartbeat,
        idempotency_key as idempotency_key,
        last_partial as last_partial,
        learned as learned,
        register_type as register_type,
        remaining as remaining,
        resumable as resumable,
        spend as spend,
        stray_threads as stray_threads,
        subscribe as subscribe,
        budgets as budgets,
        http as http,
        runs as runs,
        stores as stores,
        testing as testing,
    )
    from agentguard.sync import agents as agents, scheduling as scheduling
else:
    __all__ = agentguard.__all__

    def __getattr__(name: str) -> object:
        if name in ("agents", "scheduling"):
            return importlib.import_module(f"{__name__}.{name}")
        return getattr(agentguard, name)

    def __dir__() -> list[str]:
        return dir(agentguard)


run_process = with_own_loop(command.run_process)
sleep = driven(waits.sleep)
wait_for = driven(waits.wait_for)
