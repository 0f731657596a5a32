"""The options for reading a file of runs, and the check on a file that a command is about to write."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

import click

from agentguard._cli.options import plain
from agentguard._history.files.source import HistoryFile
from agentguard._stores.urls import open_store

_Command = TypeVar("_Command", bound=Callable[..., object])


def _pairs(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if wrong := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{wrong[0]!r} is not NAME=HEADING, as in duration_ms=Latency")
    return {name.strip(): heading.strip() for name, _, heading in (value.partition("=") for value in values)}


def file_options(command: _Command) -> _Command:
    """Add the options whose names are the keywords of ``HistoryFile``."""
    options = (
        click.option(
            "--column",
            "columns",
            metavar="NAME=HEADING",
            multiple=True,
            callback=_pairs,
            help="Read one of our columns from another heading. NAME gives the unit, as in duration_ms=Latency.",
        ),
        click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="For dates such as 01/02/2026."),
        click.option("--timezone", metavar="ZONE", help="For times with no offset: Europe/Berlin. [default: UTC]"),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark in numbers such as 1.234."),
        click.option("--encoding", metavar="NAME", help="Such as cp1250. [default: detected]"),
    )
    for option in reversed(options):
        command = option(command)
    return command


def print_notes(file: HistoryFile) -> None:
    for note in file.notes:
        click.echo(plain(f"{file.path}: {note}"), err=True)


def refuse_to_overwrite_store(path: str | os.PathLike[str], store: str | None) -> None:
    """Stop a command that would write its output over a store. Call it before the store is used.

    Args:
        path: The file that the command is about to write.
        store: The command's ``--store``. Other SQLite databases, and their logs, are protected too.

    Raises:
        click.UsageError: The file is part of a store.
    """
    target = os.path.realpath(path)
    own = open_store(store).url
    for database in {target, re.sub(r"-(wal|shm|journal)$", "", target)}:
        is_own = own.startswith("sqlite:///") and os.path.realpath(own.removeprefix("sqlite:///")) == database
        if is_own or _is_sqlite(database):
            raise click.UsageError(
                f"{os.fspath(path)} belongs to a store or another SQLite database; choose another file"
            )


def _is_sqlite(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"
