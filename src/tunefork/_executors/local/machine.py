"""The CPUs and GPUs that this process may use, and which of them are taken."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from tunefork._errors import OptionError
from tunefork._worker.protocol import Resources

_SLACK = 1e-6
_MOST_PROCESSES = 256
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """The CPUs that this process may run on, or fewer where a container's quota says so."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cpus, *_quotas(cgroups, membership)])))


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A limit on any group above ours binds us too.
        for level in (Path(group), *Path(group).parents):
            folder = cgroups / controllers / str(level).lstrip("/")
            words = _read(folder / "cpu.max").split() or [
                _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            ]
            if len(words) == 2 and all(word.isdigit() for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def visible_gpus() -> list[str]:
    """Their names for CUDA_VISIBLE_DEVICES. CUDA itself is not asked: it can't cross a fork."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        names = [name.strip() for name in listed.split(",")]
        end = next((i for i, name in enumerate(names) if name in ("", "-1", "NoDevFiles")), len(names))
        return names[:end]
    import subprocess

    try:
        lines = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in lines.splitlines()))]


class Slots:
    def __init__(
        self, cpus: float | None = None, gpus: int | None = None, custom: Mapping[str, float] | None = None
    ) -> None:
        self._total = {"CPU": usable_cpus() if cpus is None else cpus, **(custom or {})}
        self._used = dict.fromkeys(self._total, 0.0)
        self._gpu_count = gpus
        self._held: dict[str, tuple[Resources, list[str]]] = {}

    @cached_property
    def _gpu_room(self) -> dict[str, float]:
        names = (
            None
            if self._gpu_count is not None and "CUDA_VISIBLE_DEVICES" not in os.environ
            else visible_gpus()
        )
        if names is None:
            names = [str(index) for index in range(self._gpu_count or 0)]
        elif self._gpu_count is not None and self._gpu_count > len(names):
            raise OptionError(
                f"init() was given num_gpus={self._gpu_count}, but CUDA_VISIBLE_DEVICES names {len(names)}."
            )
        return dict.fromkeys(names[: self._gpu_count], 1.0)

    def totals(self) -> dict[str, float]:
        return {**self._total, **({"GPU": len(self._gpu_room)} if self._gpu_room else {})}

    def check(self, resources: Resources) -> None:
        if resources.nodes > 1:
            raise OptionError(
                f"A trial asks for {resources.nodes} nodes, but this run is on one machine. "
                "Connect to a Ray cluster with tunefork.init(address=...)."
            )
        for name, amount in resources.amounts().items():
            if name == "memory" and name not in self._total:
                import psutil

                self._total[name], self._used[name] = psutil.virtual_memory().total, 0.0
            total = len(self._gpu_room) if name == "GPU" else self._total.get(name, 0)
            if amount > total + _SLACK:
                option = {"CPU": "num_cpus=...", "GPU": "num_gpus=..."}.get(
                    name, f"resources={{{name!r}: ...}}"
                )
                raise OptionError(
                    f"Each trial asks for {amount:g} {name}, but this machine has {total:g}, so none could ever "
                    f"start. Ask for less, or say what there is with tunefork.init({option})."
                )

    def has_room(self, resources: Resources) -> bool:
        return len(self._held) < _MOST_PROCESSES and all(
            self._free_gpus(amount)
            if name == "GPU"
            else self._used[name] + amount <= self._total[name] + _SLACK
            for name, amount in resources.amounts().items()
        )

    def take(self, holder: str, resources: Resources) -> list[str]:
        """Gives the GPUs to make visible."""
        gpus = self._free_gpus(resources.gpu) if resources.gpu else []
        self._held[holder] = resources, gpus
        self._count(resources, gpus, 1)
        return gpus

    def release(self, holder: str) -> None:
        self._count(*self._held.pop(holder), -1)

    def _count(self, resources: Resources, gpus: list[str], sign: int) -> None:
        for name, amount in resources.amounts().items():
            if name != "GPU":
                self._used[name] += sign * amount
        for gpu in gpus:
            self._gpu_room[gpu] -= sign * min(resources.gpu, 1)

    def _free_gpus(self, amount: float) -> list[str]:
        """A fraction goes to the emptiest GPU, so that trials share one only when they must."""
        fitting = [gpu for gpu, room in self._gpu_room.items() if room + _SLACK >= min(amount, 1)]
        fitting.sort(key=lambda gpu: -round(self._gpu_room[gpu], 6))
        wanted = max(int(amount), 1)
        return fitting[:wanted] if len(fitting) >= wanted else []
