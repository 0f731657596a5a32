"""What agent frameworks add to a step's calls. They are recognised by name, so that none is imported."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from agentguard._budgets.scope import current_scope
from agentguard._codec.fingerprints import fingerprint
from agentguard._runs.context import CallGroup
from agentguard._runs.trails import NAMED

_CONTEXTS = {
    "agents": ("RunContextWrapper",),
    "celery": ("Task",),
    "fastmcp": ("Context",),
    "langchain": ("ToolRuntime",),
    "langchain_core": ("BaseCallbackManager", "BaseRunManager"),
    "langgraph": ("Runtime", "ToolRuntime", "BaseStore"),
    "mcp": ("Context", "RequestContext", "ServerRequestContext"),
    "pydantic_ai": ("RunContext",),
}
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_PYDANTIC_AI_STAMPS = ("timestamp", "run_id", "conversation_id")


def _is_one_of(kind: type, names: dict[str, tuple[str, ...]]) -> bool:
    return any(base.__name__ in names.get(str(base.__module__).partition(".")[0], ()) for base in kind.__mro__)


@functools.lru_cache(1024)
def _is_context_class(kind: type) -> bool:
    return _is_one_of(kind, _CONTEXTS)


def is_context(value: Any) -> bool:
    """Whether an argument is something that a framework passes to any tool or node that asks for it."""
    kind: type = type(value)
    if kind is dict:  # LangChain's RunnableConfig.
        return "configurable" in value and "callbacks" in value
    if callable(value) and "stream_writer" in getattr(value, "__name__", ""):
        return str(getattr(value, "__module__", "")).startswith("langgraph.")
    return _is_context_class(kind)


@functools.lru_cache(1024)
def _stamps_of(kind: type) -> tuple[str, ...]:
    if _is_one_of(kind, {"langchain_core": ("BaseMessage",)}):
        return ("id",)
    if str(kind.__module__).startswith("pydantic_ai."):
        return tuple(name for name in _PYDANTIC_AI_STAMPS if name in getattr(kind, "__dataclass_fields__", ()))
    return ()


def without_stamps(value: Any) -> object:
    """A message without the random id or the time that its framework gives it anew in each process."""
    stamps = _stamps_of(type(value))  # type: ignore[arg-type]
    if not stamps or (stamps == ("id",) and not _RANDOM_ID.search(value.id or "")):
        return value
    twin = value.__copy__() if hasattr(value, "__copy__") else object.__new__(type(value))
    vars(twin).update(vars(value), **dict.fromkeys(stamps))
    return twin


def graph_task() -> tuple[bytes, object] | None:
    """In a task of a LangGraph graph that has a checkpointer: its branch's label, and what stands for this execution.

    A checkpointer skips the nodes that have finished, so calls cannot be counted from the start of the graph. Task ids
    are random until a checkpoint is stored, so the label is made of the thread, the step and the node instead.
    """
    runnables = sys.modules.get("langchain_core.runnables.config")
    config: Any = runnables and runnables.var_child_runnable_config.get()
    settings = config and config.get("configurable")
    if not settings or not settings.get("__pregel_checkpointer") or "langgraph_step" not in config.get("metadata", ()):
        return None
    metadata = config["metadata"]
    nodes = [part.partition(":")[0] for part in metadata.get("langgraph_checkpoint_ns", "").split("|")]
    # A subgraph counts its steps from the start. Those of the graphs around it are in their checkpoints' ids.
    checkpoints = sorted(settings.get("checkpoint_map", {}).items(), key=lambda entry: len(entry[0]))
    steps = [str(checkpoint)[19:23] for _, checkpoint in checkpoints[:-1]]
    place = (
        str(settings.get("thread_id")),
        nodes,
        steps,
        metadata["langgraph_step"],
        repr(metadata.get("langgraph_path")),
    )
    return NAMED + fingerprint(place), settings.get("__pregel_scratchpad")


class InterruptCount:
    """Stands in for a graph task's count of ``interrupt()`` calls, by which LangGraph hands out the answers.

    A step that replays does not call ``interrupt()`` again, so the next step to call it would get that step's answer.
    """

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = count
        self._made = 0

    @classmethod
    def of(cls, execution: Any) -> "InterruptCount | None":
        count = getattr(execution, "interrupt_counter", None)
        if count is not None and not isinstance(count, cls):
            object.__setattr__(execution, "interrupt_counter", count := cls(count))
        return count

    def __call__(self) -> int:
        self._made += 1
        scope = current_scope()
        group = scope.call.run if scope is not None and scope.call is not None else None
        while isinstance(group, CallGroup) and group.owner is not None:
            group.remember(_note_name(group.owner.key), b"%d" % self._made)
            group = group.owner.group
        return self._count()

    def skip(self, group: CallGroup, call: bytes) -> None:
        """Count what a call had counted, if it replays."""
        replays = group.is_finished(call) or (call, 0) in group.journal.state.pinned
        while replays and self._made < int(group.recall(_note_name(call)) or 0):
            self._made += 1
            self._count()


def _note_name(call: bytes) -> str:
    return f"interrupts in {call.hex()}"
