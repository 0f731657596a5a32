"""A tool's error that a model was told of, kept so that a resumed conversation reads the same."""

import builtins

SavedError = tuple[str, str, str, str]


def describe(error: Exception) -> SavedError:
    base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return base.__name__, type(error).__name__, str(error), repr(error)


def rebuild(saved: SavedError) -> Exception:
    """An error that prints as the first did, and is of the same built-in kind. No other class is looked up."""
    base_name, name, text, representation = saved
    base = getattr(builtins, base_name, None)
    if not (isinstance(base, type) and issubclass(base, Exception)) or issubclass(base, ExceptionGroup | UnicodeError):
        base = Exception
    kind = type(name, (base,), {"__str__": lambda self: text, "__repr__": lambda self: representation})
    error: Exception = kind(text)
    return error
