"""The ways to get a fresh process: a fork of a warm template, or a new interpreter."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, NamedTuple, Protocol

from tunefork._errors import OptionError
from tunefork._executors.local.switchboard import Switchboard
from tunefork._worker import protocol
from tunefork._worker.children import ENTRY
from tunefork._worker.entry import ROLE_VARIABLE
from tunefork._worker.fork_safety import fork_is_safe
from tunefork._worker.job import Job
from tunefork._worker.protocol import Assignment, Line

START_VARIABLE = "TUNEFORK_START_METHOD"

# Slow to import, and known to compute nothing while they are imported.
_LIBRARIES = ("numpy", "pandas", "scipy", "sklearn", "torch", "torchvision", "lightning", "pytorch_lightning")


class Libraries(NamedTuple):
    """What a template imports ahead of the attempts."""

    named: list[str]
    """By the trainable, in its own body."""
    loaded: list[str]
    """By the driver."""


def libraries_for(job: Job) -> Libraries:
    return Libraries(_libraries_named_by(job.trainable), [name for name in _LIBRARIES if name in sys.modules])


@dataclass
class Site:
    """What a launcher works with."""

    job: Job
    job_file: Callable[[], str]
    board: Switchboard
    scratch: str
    on_exit: Callable[[str, int | str], None]
    """Takes an attempt's key, and its exit code or the reason why it has none."""
    libraries: Libraries | None = None
    """Given where the driver is another process. `job` then lacks the user's objects: only the file has them."""


class Launcher(Protocol):
    broken: bool

    def start(self, key: str, assignment: Assignment) -> None: ...

    def end(self, key: str, gently: bool) -> None: ...

    def collect(self) -> None:
        """Report exits that were noticed outside the switchboard."""

    def close(self) -> None: ...


def launcher_for(site: Site, may_fork_driver: bool = True) -> Launcher:
    """The fastest way that is known to be safe."""
    method = os.environ.get(START_VARIABLE, "auto")
    if method not in ("auto", "template", "spawn"):
        raise OptionError(f'{START_VARIABLE} is {method!r}. Use "auto", "template" or "spawn".')
    if sys.platform == "linux" and method != "spawn":
        named, loaded = site.libraries or libraries_for(site.job)
        shell = replace(site.job, trainable=print, parameters={}, objects=())
        forkable = method == "auto" and may_fork_driver and not site.libraries and fork_is_safe()
        if forkable and (template := _fork_driver(site, shell, named)):
            return template
        # Loading the job imports the user's modules, which may compute. Libraries alone are the next best.
        for load_job, modules in ((True, named), (False, [*loaded, *named])):
            if template := _start_clean(site, (site.job_file(), load_job, shell, modules)):
                return template
    site.job_file()
    return _Interpreters(site)


def _libraries_named_by(trainable: Any) -> list[str]:
    """Those that the trainable imports in its own body, which each attempt would otherwise pay for."""
    functions = (
        vars(trainable).values() if isinstance(trainable, type) else [getattr(trainable, "func", trainable)]
    )
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return sorted({name for code in codes for name in code.co_names if name.partition(".")[0] in _LIBRARIES})


def _fork_driver(site: Site, shell: Job, modules: list[str]) -> _Template | None:
    from tunefork._worker.template import serve

    ours, theirs = socket.socketpair()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            site.board.close()
            os.environ.update(site.board.environment)
            theirs.settimeout(None)
            serve(Line(theirs), site.job, shell, modules, site.scratch)
        finally:
            os._exit(1)
    theirs.close()
    return _Template(site, ours, pid, lambda: os.waitpid(pid, 0)).when_ready()


def _start_clean(site: Site, orders: tuple[Any, ...]) -> _Template | None:
    ours, theirs = socket.socketpair()
    theirs.settimeout(None)
    with theirs:
        process = _interpreter(site, "template", {}, stdin=theirs)
    template = _Template(site, ours, process.pid, process.wait)
    return template.when_ready(orders)


def _interpreter(
    site: Site, role: str, environment: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    variables = {**os.environ, **site.job.environment, **site.board.environment, ROLE_VARIABLE: role}
    variables.pop(protocol.ATTEMPT_VARIABLE, None)
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(protocol.__file__)))
    if not package_root.endswith("-packages"):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), package_root]))
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    command = [sys.executable, "-m", ENTRY]
    return subprocess.Popen(command, env={**variables, **environment}, start_new_session=True, **options)


class _Template:
    def __init__(self, site: Site, connection: socket.socket, pid: int, wait: Callable[[], object]) -> None:
        connection.settimeout(None)
        self._site, self._line, self._pid, self._wait = site, Line(connection), pid, wait
        self._keys: set[str] = set()
        self.broken = False

    def when_ready(self, orders: object = None) -> _Template | None:
        """None where the template found, once warm, that it can't fork safely."""
        verdict = None
        try:
            with suppress(EOFError, OSError):
                if orders:
                    self._line.send(orders)
                verdict = self._line.answer()
        finally:
            if verdict != ("ready", None):
                os.kill(self._pid, signal.SIGKILL)
                self.close()
        if verdict and verdict[1]:
            raise OptionError(
                "The trainable can't be loaded in a new process. Check that the modules it comes from can be "
                f"imported there.\n{verdict[1]}"
            )
        if self.broken:
            return None
        self._site.board.watch(self._line.socket, self._read)
        return self

    def start(self, key: str, assignment: Assignment) -> None:
        self._keys.add(key)
        self._send("start", key, pickle.dumps(assignment))

    def end(self, key: str, gently: bool) -> None:
        self._send("signal", key, signal.SIGTERM if gently else signal.SIGKILL)

    def collect(self) -> None:
        pass

    def close(self) -> None:
        if not self.broken:
            self.broken = True
            with suppress(OSError):
                self._line.socket.shutdown(socket.SHUT_RDWR)
            self._line.socket.close()
            with suppress(ChildProcessError):
                self._wait()

    def _send(self, *command: object) -> None:
        # A dead template is noticed by reading.
        with suppress(OSError):
            self._line.send(command)

    def _read(self) -> None:
        try:
            exits = [(key, detail) for _, key, detail in self._line.read()]
        except EOFError:
            self._site.board.forget(self._line.socket)
            self.close()
            from tunefork._worker.template import end_descendants_of

            end_descendants_of(self._pid)
            exits = [(key, "the process that it was forked from was killed") for key in sorted(self._keys)]
        for key, detail in exits:
            self._keys.discard(key)
            self._site.on_exit(key, detail)


class _Interpreters:
    """For systems where a fork is missing or unsafe."""

    broken = False

    def __init__(self, site: Site) -> None:
        self._site = site
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._waiters: dict[str, threading.Thread] = {}
        self._exits: queue.SimpleQueue[str] = queue.SimpleQueue()

    def start(self, key: str, assignment: Assignment) -> None:
        environment = {**assignment.environment, protocol.ATTEMPT_VARIABLE: key}
        with open(os.path.join(assignment.folder, self._site.job.logs[1]), "ab") as log:
            process = _interpreter(
                self._site, "main", environment, stdin=subprocess.PIPE, stdout=log, stderr=log
            )

        def wait() -> None:
            process.wait()
            self._exits.put(key)
            self._site.board.wake()

        self._processes[key], self._waiters[key] = process, threading.Thread(target=wait, daemon=True)
        self._waiters[key].start()

    def end(self, key: str, gently: bool) -> None:
        if process := self._processes.get(key):
            process.terminate() if gently else process.kill()

    def collect(self) -> None:
        while not self._exits.empty():
            key = self._exits.get()
            self._site.on_exit(key, self._clear_up(key))

    def close(self) -> None:
        for key in list(self._processes):
            self._processes[key].kill()
            self._clear_up(key)

    def _clear_up(self, key: str) -> int:
        self._waiters.pop(key).join()
        process = self._processes.pop(key)
        assert process.stdin
        process.stdin.close()
        _end_strays(self._site.board.environment[protocol.TOKEN_VARIABLE], key, group=process.pid)
        return process.returncode


def _end_strays(token: str, key: str, group: int) -> None:
    """Without a subreaper, an attempt's descendants are known by their group, or by its variables."""
    import psutil

    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            variables = process.environ()
            ours = variables.get(protocol.TOKEN_VARIABLE) == token
            if ours and key == variables.get(protocol.ATTEMPT_VARIABLE):
                process.kill()
