"""Reads and changes the text of a tool result among the SDK's input items."""

from typing import Any

from agentguard.agents import text_of, with_text

_SHELL = "shell_call_output"
_KINDS = (
    "function_call_output",
    "custom_tool_call_output",
    "local_shell_call_output",
    "apply_patch_call_output",
    _SHELL,
)


def text_in(item: object) -> str | None:
    """None if the item is not a result that has text."""
    if not isinstance(item, dict) or item.get("type") not in _KINDS or not item.get("output"):
        return "" if isinstance(item, dict) and item.get("type") == _KINDS[0] else None
    if item["type"] != _SHELL or isinstance(item["output"], str):
        return text_of(item["output"])
    return "".join(command.get("stderr", "") + command.get("stdout", "") for command in item["output"])


def with_output(item: dict[str, Any], text: str) -> dict[str, Any]:
    if item["type"] != _SHELL or isinstance(item["output"], str):
        return item | {"output": with_text(item["output"], text, {"type": "input_text"})}
    # Each command keeps its outcome. The text is dealt out as it was, and the last command's output takes the rest.
    commands = []
    for command in item["output"]:
        errors, both = len(command.get("stderr", "")), len(command.get("stderr", "") + command.get("stdout", ""))
        commands.append(command | {"stderr": text[:errors], "stdout": text[errors:both]})
        text = text[both:]
    commands[-1]["stdout"] += text
    return item | {"output": commands}
