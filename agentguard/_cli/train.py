"""``agentguard train``: train a model now."""

import os
from collections import Counter
from typing import Any

import click

from agentguard._base.settings import configure
from agentguard._cli.files import file_options, print_notes, refuse_to_overwrite_store
from agentguard._cli.options import EXIT_INCOMPLETE, json_option, plain, print_json, store_option
from agentguard._history.files.read import read_rows
from agentguard._history.files.source import HistoryFile
from agentguard._learning import status


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("-o", "--out", type=click.Path(dir_okay=False, writable=True), help="Export the model to this ONNX file.")
@file_options
@store_option
@json_option
def train(file: str | None, out: str | None, store: str | None, as_json: bool, **reading: Any) -> int:
    """Train a model of durations on the store's history, or on FILE, in any format that `history import` reads.

    The model goes to the store, where running programs pick it up, unless it is worse than the one there. With both
    FILE and --out, the store is not touched. Exits with 1 if there is too little data.
    """
    if out is not None:
        refuse_to_overwrite_store(out, store)
        if file is not None and os.path.realpath(file) == os.path.realpath(out):
            raise click.UsageError("--out would write over FILE; choose another file")
    configure(model=None)  # A file that programs are told to serve is no reason not to train its successor.
    if file is None:
        update = status.update_model(store, out=out)
    else:
        runs = HistoryFile(file, **reading)
        update = status.train_on(read_rows(runs), store, out=out)
        print_notes(runs)
    if update.outcome == "missing_extra":
        raise click.ClickException(update.message)
    state = update.state
    written = None if state.trained_at is None else out
    if as_json:
        print_json(
            {
                "outcome": update.outcome,
                "message": update.message,
                "rows": state.rows,
                "trained_at": state.trained_at,
                "tiers": state.tiers,
                "out": written,
            }
        )
    else:
        click.echo(update.message)
        if state.tiers:
            tiers = Counter(state.tiers.values()).most_common()
            click.echo(f"Tasks by the tier that serves them: {', '.join(f'{tier} {n:,}' for tier, n in tiers)}.")
        if written is not None:
            click.echo(f"Wrote {plain(written)}. Serve it with AGENTGUARD_MODEL or configure(model=...).")
        elif file is not None and update.outcome == "trained":
            click.echo("It is in the store, and serves tasks that have history there: see `agentguard history import`.")
        elif not state.rows:
            click.echo("Steps with learned limits record history, and `agentguard history import FILE` adds yours.")
    return EXIT_INCOMPLETE if state.trained_at is None else 0
