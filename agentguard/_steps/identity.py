"""Turns a call's function and arguments into its identity in a run."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress

import msgpack

from agentguard._base.errors import CheckpointError
from agentguard._base.stored_names import stored_module
from agentguard._codec.encoding import LARGE
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes
from agentguard._runs.known_steps import Identity, KnownStep
from agentguard._runs.trails import digest_of
from agentguard._steps.changes import IMMUTABLE
from agentguard._steps.frameworks import is_context, without_stamps
from agentguard._steps.options import Spec, receiver_name, signature_of, unwrap_partial
from agentguard._steps.receivers import Fields, FirstSeen, fields_of

_packer = msgpack.Packer(buf_size=1024)
_SCALARS = (str, bytes, int, float, tuple)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Identifier:
    """Made on a step's first call in a run."""

    def __init__(self, spec: Spec) -> None:
        function = spec.function
        inner = unwrap_partial(function)
        named = inner if hasattr(inner, "__qualname__") else type(inner)
        # multiprocessing loads the main script under another name.
        module = stored_module(
            (getattr(named, "__module__", None) or "").replace("__mp_main__", "__main__"), named.__qualname__
        )
        self.key = spec.key
        self.preset = function if isinstance(function, functools.partial) else None
        try:
            parameters = list(signature_of(inner).parameters.values())
        except ValueError:  # Some built-in functions do not say.
            parameters = []
        # A keyword may have the name of a positional-only parameter, and must not hide it.
        names = {each.name: each.name + "/" * (each.kind is each.POSITIONAL_ONLY) for each in parameters}
        self.positional = [names[each.name] for each in parameters if each.kind in _POSITIONAL]
        self.defaults = {names[each.name]: each.default for each in parameters if each.default is not each.empty}
        digests = {name: digest for name, value in self.defaults.items() if (digest := _digest_or_none(value))}
        self.identity = Identity(module, named.__qualname__, spec.name, spec.idempotent, KnownTypes.of(inner), digests)

        self.receiver_name = names.get(receiver_name(inner) or "")
        self.receiver = getattr(inner, "__self__", None) if named is inner else inner
        body = inspect.unwrap(getattr(inner, "__func__", inner))
        self.closure = body if inspect.isfunction(body) and body.__closure__ else None
        self.has_fields = bool(self.receiver_name or self.closure) or self.receiver is not None
        # An effect that is called wrongly must fail before it is on record as started.
        checked = not spec.idempotent and inspect.isfunction(inner)
        self.signature = signature_of(function, follow_wrapped=False) if checked else None
        self._fitting: set[tuple[object, ...]] = set()

    def arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[dict[str, object], object]:
        """The arguments by name, so that f(1) and f(x=1) are one call, and apart from them the receiver."""
        if self.signature is not None and (shape := (len(args), *kwargs)) not in self._fitting:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.identity.name}(): {error}") from None
            if len(self._fitting) < 64:
                self._fitting.add(shape)
        if self.preset is not None:
            args, kwargs = (*self.preset.args, *args), {**self.preset.keywords, **kwargs}
        arguments = dict(zip(self.positional, args))  # noqa: B905
        if kwargs:
            arguments.update(kwargs)
        if len(args) > len(self.positional):
            arguments["*"] = args[len(self.positional) :]
        return arguments, self.receiver if self.receiver_name is None else arguments.pop(self.receiver_name, None)

    def counted(self, arguments: dict[str, object], step: KnownStep, cause: Exception | None) -> dict[str, object]:
        """Those that identify the call. ``cause`` is the error that a fallback was given."""
        changed = step.earlier_defaults
        counted = {}
        for name, value in ({name: self.defaults[name] for name in changed} | arguments).items():
            if name in changed:
                is_left_out = _digest_or_none(value) == changed[name]
            else:
                is_left_out = name in self.defaults and _is_default(value, self.defaults[name])
            if not is_left_out and (type(value) in IMMUTABLE or not (value is cause or is_context(value))):
                counted[name] = value
        return counted

    def identifying(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        arguments: dict[str, object],
        step: KnownStep,
        cause: Exception | None,
    ) -> object:
        return self.counted(arguments, step, cause) if self.key is None else self.key(*args, **kwargs)

    def digest(self, value: object) -> bytes:
        try:
            return fingerprint(value, substitute=without_stamps)
        except CheckpointError as error:
            raise CheckpointError(
                f"a call of step {self.identity.name!r} cannot be identified: {error}. Give the step a key= function "
                "that returns plain values (and a name= if several functions share its name)"
            ) from error

    def fields(self, receiver: object, seen: FirstSeen) -> Fields:
        own = None if receiver is None else seen.of(receiver)
        captured = None if self.closure is None else seen.of(self.closure)
        if own is None or captured is None:
            return own or captured or Fields({}, b"", ())
        return Fields(own.digests | captured.digests, own.digest + captured.digest, own.others + captured.others)

    def older(self, step: KnownStep, identifying: object, unkeyed: bytes | None) -> Iterator[tuple[bytes, bytes]]:
        """What the call may have been saved as: by format 1, or before its step was given a key."""
        for digest in step.old_digests:
            with suppress(CheckpointError):
                yield digest, fingerprint(identifying)
        if unkeyed is not None:
            yield step.digest, unkeyed


def identifier_of(spec: Spec) -> Identifier:
    if not isinstance(spec.identifier, Identifier):
        spec.identifier = Identifier(spec)
    return spec.identifier


def scalars_digest(arguments: dict[str, object]) -> bytes | None:
    """``fingerprint(arguments)`` in half the time, if they are all strings, numbers and the like."""
    global _packer
    if not IMMUTABLE.issuperset(map(type, arguments.values())):
        return None
    try:
        packed = _packer.pack(arguments if len(arguments) < 2 else dict(sorted(arguments.items())))
    except (OverflowError, UnicodeEncodeError):
        return None
    if len(packed) > LARGE:
        _packer = msgpack.Packer(buf_size=1024)  # The old one would keep its buffer.
        return None
    return digest_of(packed)


def _is_default(value: object, default: object) -> bool:
    return value is default or (
        type(value) is type(default) and type(value) in _SCALARS and repr(value) == repr(default)
    )


def _digest_or_none(value: object) -> bytes | None:
    try:
        return fingerprint(value, substitute=without_stamps)
    except CheckpointError:
        return None


def loose_digest(value: object) -> bytes | None:
    """The fingerprint of a value, or else of the fields that its constructor was given."""
    boxed = {"": value}
    return (
        scalars_digest(boxed)
        or _digest_or_none(boxed)
        or (None if callable(value) else fields_of(value).digest)
        or None
    )


def inner_key(
    outer_key: str, given: dict[bytes, int], spec: Spec, args: tuple[object, ...], kwargs: dict[str, object]
) -> str:
    """The idempotency key of a call inside a step, outside a run. ``given`` counts the like calls before it."""
    identifier = identifier_of(spec)
    arguments, receiver = identifier.arguments(args, kwargs)
    if identifier.key is not None:
        arguments = {"": identifier.key(*args, **kwargs)}
    digests = {name: loose_digest(value) for name, value in arguments.items()}
    like = identifier.identity.digest + fingerprint(digests) + identifier.fields(receiver, FirstSeen()).digest
    given[like] = earlier = given.get(like, 0) + 1
    return digest_of(b"%b%b%d" % (outer_key.encode(), like, earlier)).hex()
