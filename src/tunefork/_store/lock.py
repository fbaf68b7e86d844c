"""One driver to a folder. The lock belongs to an open file, so it dies with its process."""

from __future__ import annotations

import errno
import os
import socket
import struct
import sys
from pathlib import Path

from tunefork._errors import FolderError

LOCK = ".lock"
_held: set[Lock] = set()


class Lock:
    def __init__(self, folder: Path) -> None:
        self._file = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _take(self._file)
        except OSError as error:
            # A file system without locks, such as some Lustre mounts, must not rule out running.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                os.close(self._file)
                raise _taken(folder) from None
        _held.add(self)
        holder = f"{os.getpid()} {socket.gethostname()}".ljust(80).encode()
        try:
            os.write(self._file, holder)
        except OSError:
            self.release()
            raise

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._file)


def refuse_if_held(folder: Path) -> None:
    if is_held(folder):
        raise _taken(folder)


def is_held(folder: Path) -> bool:
    """Whether a driver is alive. This takes no lock, so it can't get in a driver's way."""
    try:
        file = os.open(folder / LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        if sys.platform == "linux":
            import fcntl

            try:
                answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _whole_file(fcntl.F_RDLCK))
                return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)
            except OSError:
                pass
        return _holder_lives(folder)
    finally:
        os.close(file)


def _take(file: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        # Past the holder's name, which others must still be able to read.
        os.lseek(file, 4096, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_NBLCK, 1)
        os.lseek(file, 0, os.SEEK_SET)
    else:
        import fcntl

        if sys.platform == "linux":
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_WRLCK))
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _whole_file(kind: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)


def _holder(folder: Path) -> tuple[str, str]:
    pid, _, host = (folder / LOCK).read_text(errors="replace").strip().partition(" ")
    return pid or "?", host or "?"


def _holder_lives(folder: Path) -> bool:
    import psutil

    pid, host = _holder(folder)
    try:
        process = psutil.Process(int(pid))
        older = process.create_time() <= (folder / LOCK).stat().st_mtime + 1
        return host == socket.gethostname() and older and process.status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.Error):
        return False


def _taken(folder: Path) -> FolderError:
    pid, host = _holder(folder)
    return FolderError(
        f"{folder} is in use by process {pid} on {host}, and a folder takes one driver at a time. Wait for it "
        f"or stop it. To look at the run meanwhile: tunefork status {folder}"
    )


def _release_in_child() -> None:
    for lock in list(_held):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
