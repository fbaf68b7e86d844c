"""The journal file: one JSON event a line, only ever appended to."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tunefork._core.events import FORMAT, Created, Event, RunEnded, RunStarted
from tunefork._errors import FolderError

JOURNAL = "journal.jsonl"
SYNC_SECONDS = 0.1
_UNSYNCED_SECONDS = 10.0
"""More than a power cut can take, even where a sync is slow."""

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Event).decode


def encode(event: Event) -> bytes:
    try:
        line = _encode(event)
        if b"null" not in line:
            return line + b"\n"
    except (UnicodeError, OverflowError):
        pass
    # msgspec writes NaN and the infinities as null; json keeps them.
    return json.dumps(msgspec.to_builtins(event), separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Event:
    """Raises ValueError for a line that is not an event."""
    event: Event
    try:
        event = _decode(line)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        try:
            event = msgspec.convert(json.loads(line), Event)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ValueError(str(error)) from None
    return event


@dataclass(frozen=True)
class Damage:
    line: int
    offset: int
    cause: str
    at_end: bool
    """Whether it looks like what a crash or a power cut leaves: nothing after it, or zeros in the last moments."""


class Scan:
    """One pass over the journal as it stands. A last line without its newline is still being written."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL
        with open(self.path, "rb") as file:
            first = file.readline()
        self.created = _first_event(self.path, first)
        self.end = len(first)
        """Where the events that were read end."""
        self.damage: Damage | None = None
        self._number = 1

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        """The events after the first, each with its offset."""
        with open(self.path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(self.end)
            for line in file:
                if not line.endswith(b"\n") or self.end >= size:
                    return
                self._number += 1
                try:
                    event = decode(line)
                except ValueError as error:
                    hole = b"\0" * 8 in line
                    at_end = _all_recent(file) if hole else not file.read(1)
                    cause = "it holds a block of zeros" if hole else str(error)
                    self.damage = Damage(self._number, self.end, cause, at_end)
                    return
                yield self.end, event
                self.end += len(line)

    def latest_start(self) -> RunStarted | None:
        """Found without decoding the other lines."""
        latest = None
        with open(self.path, "rb") as file:
            for line in file:
                if line.startswith(b'{"event":"run-started"') and line.endswith(b"\n"):
                    with suppress(ValueError):
                        latest = decode(line)
        return latest if isinstance(latest, RunStarted) else None

    def reject(self) -> None:
        """The event just given can't follow those before it."""
        self.damage = Damage(self._number, self.end, "it doesn't follow from the lines before it", False)

    def describe_damage(self) -> str:
        assert self.damage
        return f"{self.path}, line {self.damage.line} (byte {self.damage.offset}), is damaged: {self.damage.cause}."


def _all_recent(lines: Iterable[bytes]) -> bool:
    """Whether a power cut may have met these lines unsynced. If not, they are work that must not be dropped."""
    first = None
    for line in lines:
        with suppress(ValueError):
            event = decode(line)
            time = getattr(event, "time", None)
            first = time if first is None else first
            if isinstance(event, (RunStarted, RunEnded)) or (
                time and time - (first or 0) > _UNSYNCED_SECONDS
            ):
                return False
    return True


def _first_event(path: Path, line: bytes) -> Created:
    try:
        head = json.loads(line)
        version = head["format"] if head["event"] == "tunefork" else None
        if isinstance(version, int) and version > FORMAT:
            raise FolderError(
                f"{path} has format {version}, written by tunefork {head.get('version', '?')}; this tunefork "
                f"reads formats up to {FORMAT}. Upgrade tunefork to open it."
            )
        event = decode(line)
        if isinstance(event, Created):
            return event
    except FolderError:
        raise
    except (ValueError, KeyError, TypeError):
        pass
    raise FolderError(
        f"{path}, line 1, is not the start of a tunefork journal. If the file is damaged, move it away: the "
        "trials' result.json and progress.csv files can then still be read."
    )


class Writer:
    """An append has reached the kernel when it returns, and the disk within about SYNC_SECONDS."""

    def __init__(self, folder: Path, end: int) -> None:
        """Anything after `end`, such as a torn line, is cut."""
        self._file = os.open(folder / JOURNAL, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        os.ftruncate(self._file, end)
        self.end = end
        self._dirty = threading.Event()
        self._closing = threading.Event()
        self._failure: OSError | None = None
        self._syncer: threading.Thread | None = None

    def start_syncing(self) -> None:
        """Apart from opening, because a process with a second thread can't be forked safely."""
        self._syncer = threading.Thread(target=self._sync_in_groups, name="tunefork-sync", daemon=True)
        self._syncer.start()

    def append(self, line: bytes) -> int:
        """Gives the line's offset."""
        if self._failure:
            raise self._failure
        try:
            written = os.write(self._file, line)
            while written < len(line):
                written += os.write(self._file, line[written:])
        except OSError as error:
            # Whatever came next would be joined to the torn line.
            self._failure = error
            raise
        if not self._dirty.is_set():
            self._dirty.set()
        self.end += len(line)
        return self.end - len(line)

    def sync(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        self._closing.set()
        self._dirty.set()
        if self._syncer:
            self._syncer.join()
        try:
            if not self._failure:
                self.sync()
        finally:
            os.close(self._file)

    def _sync_in_groups(self) -> None:
        while self._dirty.wait() and not self._closing.wait(SYNC_SECONDS):
            self._dirty.clear()
            try:
                self.sync()
            except OSError as error:
                self._failure = error
                return
            if self._closing.is_set():
                return
