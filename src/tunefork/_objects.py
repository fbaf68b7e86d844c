"""`put` and `get`, with which Ray Tune scripts pass data to their trials."""

from __future__ import annotations

from typing import Any

from tunefork._errors import OptionError


class ObjectRef:
    """A value for `get`. It travels with the trainable, and is not written into configs or results."""

    __module__ = "tunefork"

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return f"ObjectRef({type(self._value).__name__})"


def put(value: object) -> ObjectRef:
    """Wrap `value`, without copying it, for a config, a closure or `tune.with_parameters`."""
    return ObjectRef(value)


def get(object_refs: ObjectRef | list[ObjectRef], *, timeout: float | None = None) -> Any:
    """The value that `put` was given, or a list of them. It never waits."""
    if isinstance(object_refs, list):
        return [get(each) for each in object_refs]
    if not isinstance(object_refs, ObjectRef):
        raise OptionError(f"get() takes what tunefork's put() returned, not {object_refs!r:.80}.")
    return object_refs._value
