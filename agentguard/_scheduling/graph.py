"""A plan's nodes, and an order in which each comes after those that it depends on."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agentguard._steps.options import StepOptions

_MOST_NAMED = 20


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    function: Callable[[], Awaitable[Any]]
    after: tuple[str, ...]
    expected: float | None
    optional: bool
    options: StepOptions


def in_order(nodes: Mapping[str, Node]) -> list[Node]:
    """Raises ``ValueError``, naming the nodes, if there is no such order."""
    unknown = [
        f"{node.name!r} is after {name!r}" for node in nodes.values() for name in node.after if name not in nodes
    ]
    if unknown:
        raise ValueError(f"the plan names nodes that it does not have: {_listed(unknown, ', ')}")
    waits = {name: len(node.after) for name, node in nodes.items()}
    dependents: dict[str, list[Node]] = {name: [] for name in nodes}
    for node in nodes.values():
        for name in node.after:
            dependents[name].append(node)
    order = [node for node in nodes.values() if not node.after]
    for node in order:
        for dependent in dependents[node.name]:
            waits[dependent.name] -= 1
            if not waits[dependent.name]:
                order.append(dependent)
    if len(order) < len(nodes):
        cycle = _a_cycle(nodes, waits)
        raise ValueError(f"the plan has a cycle: {_listed([repr(name) for name in cycle], ' is after ')}")
    return order


def _a_cycle(nodes: Mapping[str, Node], waits: Mapping[str, int]) -> list[str]:
    """A node that still waits does so for another that waits, so following them must come round."""
    walked: dict[str, int] = {}
    name = next(filter(waits.get, nodes))
    while name not in walked:
        walked[name] = len(walked)
        name = next(filter(waits.get, nodes[name].after))
    return [*list(walked)[walked[name] :], name]


def _listed(texts: list[str], separator: str) -> str:
    more = len(texts) - _MOST_NAMED
    return separator.join(texts[:_MOST_NAMED]) + (f" (and {more:,} more)" if more > 0 else "")
