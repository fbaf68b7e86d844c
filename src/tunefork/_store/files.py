"""Writing files so that a reader, or a crash, never meets half of one."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable

StrPath = str | os.PathLike[str]

_BINARY = getattr(os, "O_BINARY", 0)
_NO_ROOM = {errno.ENOSPC, errno.EROFS, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)}


def is_out_of_room(error: BaseException | None) -> bool:
    """Whether `error` says that the disk is full, over quota or read-only."""
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def append(path: StrPath, content: bytes | Iterable[bytes], sync: bool = False) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | _BINARY, 0o666)
    try:
        for piece in [content] if isinstance(content, bytes) else content:
            while piece:
                piece = piece[os.write(file, piece) :]
        if sync:
            os.fsync(file)
    finally:
        os.close(file)


def replace(path: StrPath, content: bytes | Iterable[bytes], sync: bool = False) -> None:
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.new")
    remove(draft)
    try:
        append(draft, content, sync)
        os.replace(draft, path)
    except OSError:
        remove(draft)
        raise
    if sync:
        flush_to_disk(folder)


def remove(path: StrPath) -> None:
    if os.path.lexists(path):
        os.remove(path)


def flush_to_disk(path: StrPath) -> None:
    """Sync a file or a folder. Windows can't open a folder, and some file systems can't sync one."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            os.fsync(file)
        finally:
            os.close(file)
    except OSError as error:
        if is_out_of_room(error) or error.errno == errno.EIO:
            raise
