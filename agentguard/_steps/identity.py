"""Turns a call's function and arguments into its identity in a run."""

import functools
import inspect
from typing import Any

from agentguard._base.errors import CheckpointError
from agentguard._base.stored_names import stored_module
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes
from agentguard._runs.calls import Branch, Entry, Identity
from agentguard._steps.options import Spec, receiver_name, unwrap_partial

_SCALARS = (str, bytes, int, float, tuple)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Identifier:
    """Made on a step's first call in a run."""

    def __init__(self, spec: Spec) -> None:
        function = spec.function
        inner = unwrap_partial(function)
        named = inner if hasattr(inner, "__qualname__") else type(inner)
        # multiprocessing loads the main script under another name.
        module = (named.__module__ or "").replace("__mp_main__", "__main__")
        digest = fingerprint((stored_module(module, named.__qualname__), named.__qualname__, spec.name))
        self.identity = Identity(spec.name, digest, spec.idempotent, KnownTypes.of(inner))
        self.key = spec.key
        self.function = getattr(inner, "__func__", inner)
        self.receiver = getattr(inner, "__self__", None)
        self.preset = function if isinstance(function, functools.partial) else None
        try:
            parameters = list(inspect.signature(inner).parameters.values())
        except ValueError:  # Some built-in functions do not say.
            parameters = []
        # A keyword may have the name of a positional-only parameter, and must not hide it.
        names = {each.name: each.name + "/" * (each.kind is each.POSITIONAL_ONLY) for each in parameters}
        self.positional = [names[each.name] for each in parameters if each.kind in _POSITIONAL]
        self.defaults = {names[each.name]: each.default for each in parameters if each.default is not each.empty}
        self.receiver_name = names.get(receiver_name(inner) or "")
        # An effect that is called wrongly must fail before it is on record as started.
        checked = not spec.idempotent and inspect.isfunction(inner)
        self.signature = inspect.signature(function, follow_wrapped=False) if checked else None

    def enter(
        self, branch: Branch, args: tuple[Any, ...], kwargs: dict[str, Any], stage: str, cause: Exception | None
    ) -> Entry:
        """``cause`` is the error that a fallback was given, which is no part of the identity of what it calls."""
        if self.signature is not None:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.identity.name}(): {error}") from None
        if self.key is not None:
            return branch.call(self.identity, self._fingerprint(self.key(*args, **kwargs)), None, True, stage)
        if self.preset is not None:
            args, kwargs = (*self.preset.args, *args), {**self.preset.keywords, **kwargs}
        # By name and without defaults, so that f(1), f(x=1) and f(1, y=default) are one call.
        arguments = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(args) > len(self.positional):
            arguments["*"] = args[len(self.positional) :]
        for name, default in self.defaults.items():
            if name in arguments and _is_default(arguments[name], default):
                del arguments[name]
        if cause is not None:
            arguments = {name: value for name, value in arguments.items() if value is not cause}
        receiver = self.receiver if self.receiver_name is None else arguments.pop(self.receiver_name, None)
        return branch.call(self.identity, self._fingerprint(arguments), (self.function, receiver), False, stage)

    def _fingerprint(self, value: object) -> bytes:
        try:
            return fingerprint(value)
        except CheckpointError as error:
            raise CheckpointError(
                f"a call of step {self.identity.name!r} cannot be identified: {error}. Give the step a key= function "
                "that returns plain values (and a name= if several functions share its name)"
            ) from error


def _is_default(value: object, default: object) -> bool:
    return value is default or (
        type(value) is type(default) and type(value) in _SCALARS and repr(value) == repr(default)
    )
