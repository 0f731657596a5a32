"""The library's logger, and how an error is named in it."""

import logging
import traceback

from agentguard._base.errors import AgentGuardError, NotPerformed
from agentguard._base.settings import settings

log = logging.getLogger("agentguard")

_MOST_PROBLEMS = 1000
_logged: set[str] = set()


def describe(error: BaseException) -> str:
    """An error's type and where it was raised. Its text may hold a token or a user's data, so it is left out.

    Our own errors are worded to be shown, and the ``log_error_text`` setting shows the text of all.
    """
    name = type(error).__name__
    if settings.log_error_text or (isinstance(error, AgentGuardError) and not isinstance(error, NotPerformed)):
        name = f"{name}: {error}"
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return name
    frame, line = frames[-1]
    return f"{name} (at {frame.f_code.co_filename}:{line})"


def log_once(problem: str, error: BaseException | None = None) -> None:
    """Log a problem the first time it is met: as an error if one caused it, else as a warning."""
    if problem in _logged or len(_logged) >= _MOST_PROBLEMS:
        return
    _logged.add(problem)
    if error is None:
        log.warning("%s", problem)
    else:
        log.error("%s: %s", problem, describe(error))
