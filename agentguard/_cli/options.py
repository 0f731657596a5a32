"""Options and output that every command shares."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

EXIT_INCOMPLETE = 1
"""The command worked, and found or left something unfinished."""
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

Command = TypeVar("Command", bound=Callable[..., object])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def store_option(command: Command) -> Command:
    """Give a click command the ``--store URL`` option, which it receives as ``store``.

    Args:
        command: The command's function.
    """
    text = "The store. [default: $AGENTGUARD_STORE, else SQLite under ./.agentguard/]"
    return click.option("--store", metavar="URL", help=text)(command)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False))


def console(*, stderr: bool = False) -> Any:
    """A rich console that reads no markup in what it is given."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive the terminal.

    Args:
        text: Any text, such as a file name or an error message.
    """
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


class Duration(click.ParamType):  # type: ignore[type-arg]
    """Seconds, or ``500ms``, ``90s``, ``10m``, ``1h30m``, ``7d``."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "": 1}
        text = str(value).lower().replace(" ", "")
        parts = re.findall(r"(\d+\.?\d*|\.\d+)(ms|[smhd]|$)", text)
        if not text or "".join(map("".join, parts)) != text or (len(parts) > 1 and not parts[-1][1]):
            self.fail(f"{value!r} is not a duration such as 90s, 10m or 1h30m", param, ctx)
        return sum(float(number) * units[unit] for number, unit in parts)
