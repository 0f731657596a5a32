"""What can be read from any client's error. Clients are recognised by shape, so that none is imported."""

from collections.abc import Iterator

from agentguard._base.errors import SpendExceeded, leaves

MAX_CAUSES = 16


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and then each error that it wraps."""
    link: object = error
    for _ in range(MAX_CAUSES):
        if not isinstance(link, BaseException):
            return
        yield link
        # urllib and urllib3 keep the error that they wrap in ``reason``.
        link = link.__cause__ if link.__cause__ is not None else attribute(link, "reason")


def related(error: BaseException) -> Iterator[BaseException]:
    """The error, its causes, and the same for the members of each group among them."""
    seen: set[int] = set()
    waiting = [error]
    while waiting:
        for link in causes(waiting.pop()):
            if id(link) in seen:
                break
            seen.add(id(link))
            yield link
            if isinstance(link, BaseExceptionGroup):
                waiting.extend(link.exceptions)


def out_of_money(error: BaseException) -> bool:
    """Whether it is a ``SpendExceeded``, however wrapped. That says nothing about the service that was to be called."""
    return all(any(isinstance(link, SpendExceeded) for link in related(leaf)) for leaf in leaves(error))


def attribute(thing: object, *path: str) -> object:
    """Follow attributes or keys. None where one is missing, or is a property that raises."""
    try:
        for name in path:
            if thing is None:
                break
            thing = thing.get(name) if isinstance(thing, dict) else getattr(thing, name, None)
    except Exception:
        return None
    return thing


def class_names(error: BaseException) -> set[str]:
    """The names of its class and its bases, each also as ``package.Name``."""
    kinds = type(error).__mro__
    return {kind.__name__ for kind in kinds} | {
        f"{str(kind.__module__).split('.')[0]}.{kind.__name__}" for kind in kinds
    }


_STATUS_PLACES = (
    ("status_code",),
    ("status",),
    ("response", "status_code"),
    ("response", "status"),
    ("response", "ResponseMetadata", "HTTPStatusCode"),  # botocore
)


def http_status(error: BaseException) -> int | None:
    """The status of the response that the error stands for, if any."""
    places = _STATUS_PLACES
    for place in (*places, ("code",)) if str(type(error).__module__).startswith("google.") else places:
        if isinstance(status := attribute(error, *place), int) and 100 <= status <= 599:
            return int(status)
    return None


def http_headers(error: BaseException) -> dict[str, str]:
    """The headers of the response that the error stands for, with lower-case names."""
    for place in (("response", "headers"), ("headers",), ("response", "ResponseMetadata", "HTTPHeaders")):
        if callable(items := getattr(attribute(error, *place), "items", None)):
            return {str(name).lower(): str(value) for name, value in items()}
    return {}
