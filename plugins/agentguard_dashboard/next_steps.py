"""How to go on with a run, as commands that work when they are pasted into a shell."""

import re
import shlex
from collections.abc import Iterator

from agentguard.runs import RunInfo
from agentguard_dashboard.window import Json

MOST_CALLS = 10
_FROM_ENVIRONMENT = '"${AGENTGUARD_STORE:?set it to the URL of the store}"'
_SECRET = re.compile(r"://[^/?#]*:.*@|[?&][^=&]*(pass|secret|token|key|sig)", re.IGNORECASE)


def store_argument(given: str | None, public: str) -> str:
    """The ``--store`` to print. ``public`` lacks the user and the options, and ``given`` may hold a password."""
    if given is None or public.startswith("sqlite:"):
        return f"--store {shlex.quote(public)}"
    return f"--store {_FROM_ENVIRONMENT if _SECRET.search(given) else shlex.quote(given)}"


def next_steps(run: RunInfo, store: str) -> Iterator[Json]:
    """Each step is some advice, with the commands that carry it out."""

    def command(label: str, verb: str, *arguments: str) -> Json:
        dashes = "-- " if any(argument.startswith("-") for argument in arguments) else ""
        return {"label": label, "line": f"agentguard runs {verb} {store} {dashes}{shlex.join(arguments)}"}

    again = "Start the program again with the same run id. Finished calls replay, and the rest goes on."
    if run.id.startswith("scan-"):
        again = "Start the same agentguard scan command again, in the same folder. Finished items are not repeated."
    cancel = command("To give it up", "cancel", run.id)
    if run.state == "unsettled":
        for call in run.unsettled[:MOST_CALLS]:
            yield {
                "call": f"{call.name} ({call.item})" if call.item else call.name,
                "key": call.idempotency_key,
                "text": "may or may not have had its effect. Ask the service that it called.",
                "commands": [
                    command(
                        "If it did (in place of null, give its result as JSON)", "settle --result null", run.id, call.id
                    ),
                    command("If it did not", "settle --rerun", run.id, call.id),
                ],
            }
        if (more := len(run.unsettled) - MOST_CALLS) > 0:
            yield {"text": f"{more:,} more calls are unsettled.", "commands": [command("To list them", "show", run.id)]}
        yield {"text": "When all are settled, " + again[0].lower() + again[1:], "commands": []}
    elif run.state == "waiting":
        names = list(dict.fromkeys(wait.name for wait in run.waits if wait.name is not None))[:MOST_CALLS]
        signals = [
            command(f"To send {name} (in place of true, give any JSON)", "signal", run.id, name, "true")
            for name in names
        ]
        then = (
            "It goes on by itself when that comes."
            if run.owner
            else "When that has come, " + again[0].lower() + again[1:]
        )
        yield {"text": then, "commands": [*signals, cancel]}
    elif run.state in ("interrupted", "incomplete", "failed"):
        retry = command("If a failure replays, and should be tried anew", "retry", run.id)
        failed = run.state == "failed" or any(call.outcome in ("error", "timeout") for call in run.calls)
        yield {"text": again, "commands": [retry, cancel] if failed else [cancel]}
    elif run.state == "running":
        yield {"text": "Nothing is needed.", "commands": [command("To follow it", "watch", run.id), cancel]}
    elif run.state == "cancelled":
        yield {"text": "To start it over, effects included, enter it with resumable(id, fresh=True).", "commands": []}
