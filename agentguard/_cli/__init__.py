"""The ``agentguard`` command."""

import importlib
import os
import sys
from contextlib import suppress

import click

from agentguard._base.errors import AgentGuardError
from agentguard._cli.options import EXIT_ERROR, EXIT_INTERRUPTED, plain

_BUILT_IN = {"history": "history", "replay": "replay", "runs": "runs", "scan": "scan.command", "train": "train"}
"""Each command's module."""


class _LazyCommands(click.Group):
    """Imports only the command that is run. Plugins add theirs by entry point."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from importlib.metadata import entry_points

        return sorted({*_BUILT_IN, *entry_points(group="agentguard.commands").names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None
        if cmd_name in _BUILT_IN:
            command = getattr(importlib.import_module(f"agentguard._cli.{_BUILT_IN[cmd_name]}"), cmd_name)
        else:
            from importlib.metadata import entry_points

            command = next((entry.load() for entry in entry_points(group="agentguard.commands", name=cmd_name)), None)
        return command


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="agentguard")
def root() -> None:
    """Run scans that finish on time and resume, and look into runs and their history."""


def _fill_closed_streams() -> None:
    """A file that we open would otherwise take a closed stream's place, and be printed into."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Commands raise for bad input, and this prints the one line."""
    _fill_closed_streams()
    try:
        code = root.main(arguments, prog_name="agentguard", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = EXIT_ERROR
    except click.Abort:
        code = EXIT_INTERRUPTED
    except (click.ClickException, AgentGuardError, OSError, ValueError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        with suppress(OSError):
            click.echo(f"agentguard: {plain(' '.join(message.splitlines()))}", err=True)
        code = EXIT_ERROR
    sys.exit(code if isinstance(code, int) else 0)
