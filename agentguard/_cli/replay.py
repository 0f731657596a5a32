"""``agentguard replay``: what learned limits would have done to recorded runs."""

from dataclasses import asdict
from typing import Any

import click

from agentguard._budgets.timings import show
from agentguard._cli.files import file_options, print_notes
from agentguard._cli.options import Duration, console, json_option, print_json
from agentguard._history.files.read import read_rows
from agentguard._history.files.source import HistoryFile
from agentguard._predictor import backtest


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "--default", type=Duration(), help="Your fixed limit. [default: 1.5 times the p99 of the first fifth of the runs]"
)
@click.option(
    "--false-kill-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.005,
    show_default=True,
    help="The share of healthy runs that may be cut.",
)
@click.option("--task", metavar="NAME", help="Only this task.")
@click.option("--no-train", is_flag=True, help="Use profiles alone, as without the train extra.")
@file_options
@json_option
def replay(
    file: str,
    default: float | None,
    false_kill_rate: float,
    task: str | None,
    no_train: bool,
    as_json: bool,
    **reading: Any,
) -> None:
    """Run the history in FILE under learned limits, a fixed limit and common rules, as if each had been live.

    FILE is in any format that `history import` reads. No store is read or written.
    """
    runs = HistoryFile(file, **reading)
    with console(stderr=True).status("Replaying"):
        rows = [row for row in read_rows(runs) if task in (None, row.task)]
        print_notes(runs)
        if task is not None and not rows:
            raise ValueError(f"{file} has no task named {task!r}")
        train = False if no_train else None
        report = backtest.replay(rows, default=default, false_kill_rate=false_kill_rate, train=train)
    if as_json:
        print_json(asdict(report))
    else:
        _print(report)


def _print(report: backtest.Report) -> None:
    from rich.table import Table

    table = Table("policy", box=None, header_style="bold", pad_edge=False)
    for heading in ("false kills", "wait", "wait if tuned"):
        table.add_column(heading, justify="right", no_wrap=True)
    for policy in report.policies:
        ours = policy is report.learned
        tuned = "" if ours else "out of reach" if policy.best_wait is None else show(policy.best_wait)
        table.add_row(policy.name, f"{policy.false_kills:.2%}", show(policy.wait), tuned, style="bold" if ours else "")
    limit, out = report.limit, console()
    tiers = ", ".join(f"{tier} {count:,}" for tier, count in sorted(report.sources.items(), key=lambda item: -item[1]))
    out.print(f"{report.rows:,} runs. The first fifth is history; of the rest, {report.judged:,} finished.")
    out.print(f"Default {show(limit.default)}, target {100 * limit.false_kill_rate:g}% false kills.")
    out.print(f"Served by: {tiers}.\n")
    out.print(table)
    out.print(
        "\nfalse kills: the share of the finished runs that would have been cut.\n"
        "wait: how long a typical hang would be waited for.\n"
        "wait if tuned: the same, tuned in hindsight to the learned false kills.",
        style="dim",
    )
