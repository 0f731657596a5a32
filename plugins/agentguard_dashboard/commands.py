"""``agentguard dashboard`` and ``agentguard report``."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from agentguard.commands import plain, refuse_to_overwrite_store, store_option
from agentguard.stores import open_store

DEFAULT_PORT = 8765


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help=f"0 takes any free one. [default: {DEFAULT_PORT}, if free]")
@click.option("--open", "open_browser", is_flag=True, help="Open it in a browser.")
@store_option
def dashboard(port: int | None, open_browser: bool, store: str | None) -> None:
    """Serve a live, read-only dashboard on 127.0.0.1, at an address that holds a secret."""
    from agentguard_dashboard.board import Board
    from agentguard_dashboard.server import Server

    opened = open_store(store)
    board = Board(opened, store or os.environ.get("AGENTGUARD_STORE"))
    try:
        server = Server(board, DEFAULT_PORT if port is None else port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        if port is not None:
            raise click.ClickException(f"port {port} is in use; choose another with --port") from None
        server = Server(board, 0)
    with server, TemporaryDirectory() as private, suppress(KeyboardInterrupt):
        board.view("overview")  # a store that cannot be read is reported here, and the first page is ready
        click.echo(f"Dashboard at {server.url} for {plain(opened.url)} (Ctrl-C stops it)")
        if open_browser:
            # Other users can read a browser's command line, so it gets a file that leads to the secret address.
            leader = Path(private, "dashboard.html")
            leader.write_text(f'<meta http-equiv="refresh" content="0; url={server.url}">', encoding="utf-8")
            click.launch(leader.as_uri())
        server.serve_forever()


@click.command()
@click.option("-o", "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The HTML file.")
@click.option(
    "--period",
    type=click.Choice(["1h", "24h", "7d", "30d", "all"]),
    default="all",
    show_default=True,
    help="How far back from the last attempt.",
)
@store_option
def report(out: Path, period: str, store: str | None) -> None:
    """Write the dashboard as one page that needs no server and no network."""
    from agentguard_dashboard.board import Board
    from agentguard_dashboard.page import report_page

    if str(out) != "-":
        refuse_to_overwrite_store(out, store)
    page = report_page(Board(open_store(store), store or os.environ.get("AGENTGUARD_STORE")).report(period))
    if str(out) == "-":
        click.echo(page.encode(), nl=False)
        return
    out.write_text(page, encoding="utf-8", newline="")
    click.echo(f"Wrote {plain(str(out))}.")
