"""Carries the classes and functions of the user's script to processes that must not run the script.

Running it would start a second search where it has no `__main__` guard, and a notebook has no script at all.
They travel by value and are put into the new process's `__main__`, where `torch.save` and `pickle` look.
"""

from __future__ import annotations

import marshal
import sys
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import IO, Any

import cloudpickle

from tunefork._store.pickling import copy_if_unimportable


def dump(value: object, file: IO[bytes], reducers: Mapping[type, Any] | None = None) -> None:
    scripted: list[Any] = []
    table = ChainMap(dict(reducers or {}), cloudpickle.Pickler.dispatch_table)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = table

        def reducer_override(self, found: Any) -> Any:
            if isinstance(found, CodeType):
                # cloudpickle drops the file's name, and a traceback would then show no source.
                with suppress(ValueError):
                    return marshal.loads, (marshal.dumps(found),)
            if isinstance(found, (type, FunctionType)):
                copy_if_unimportable(found)
                if found.__module__ == "__main__" and found.__qualname__.isidentifier():
                    scripted.append(found)
            return super().reducer_override(found)

    # The list is written after the value, by which time it is full.
    Pickler(file).dump(_Parcel(value, scripted))


class _Parcel:
    def __init__(self, value: object, scripted: list[Any]) -> None:
        self._contents = (value, scripted)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, self._contents


def _unwrap(value: object, scripted: list[Any]) -> object:
    from tunefork._worker.children import prepare_for_children

    script = vars(sys.modules["__main__"])
    for found in scripted:
        script.setdefault(found.__qualname__, found)
    prepare_for_children()
    return value
