"""Names for trials and their folders, in Ray Tune's pattern."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunefork._errors import OptionError
from tunefork._space.tree import has_path, name_of, value_at, variables
from tunefork._values import Config, flatten, to_plain

_LONGEST_TAG = 100
_UNSAFE = re.compile(r"[^A-Za-z0-9_.\-]+")


@dataclass
class NewTrial:
    """What `trial_name_creator` and `trial_dirname_creator` are given."""

    trial_id: str
    trainable_name: str
    config: Config
    experiment_tag: str
    evaluated_params: dict[str, Any]
    name: str

    def __str__(self) -> str:
        return self.name


class Naming:
    def __init__(
        self,
        trainable: str,
        space: Config,
        date: str = "",
        name_creator: Callable[[Any], str] | None = None,
        folder_creator: Callable[[Any], str] | None = None,
    ) -> None:
        self._trainable, self._date = safe(trainable), date
        self._paths = sorted((path for path, _ in variables(space)), key=name_of)
        self._fixed = flatten(space).keys()
        self._name_creator, self._folder_creator = name_creator, folder_creator
        self.taken: set[str] = set()
        """The folders that trials have, kept only where the user names them."""

    def __call__(self, trial_id: str, index: int, config: Config) -> tuple[str, str, str]:
        varied = {name_of(path): value_at(config, path) for path in self._paths if has_path(config, path)}
        if not self._paths:
            varied = {key: value for key, value in flatten(config).items() if key not in self._fixed}
        shown = ",".join(f"{safe(key.rpartition('/')[2])}={_shown(value)}" for key, value in varied.items())
        tag = f"{index}_{shown}" if shown else str(index)
        trial = NewTrial(trial_id, self._trainable, config, tag, varied, f"{self._trainable}_{trial_id}")
        if self._name_creator:
            trial.name = str(self._name_creator(trial))
        if self._folder_creator is None:
            return trial.name, tag, f"{safe(trial.name)[:80]}_{tag[:_LONGEST_TAG]}_{self._date}"
        folder = str(self._folder_creator(trial))
        if (
            not folder
            or folder.startswith(".")
            or "/" in folder
            or "\\" in folder
            or len(folder.encode()) > 200
        ):
            raise OptionError(
                f"trial_dirname_creator gave {folder!r}. It must give one folder's name: no slash, no leading "
                "dot, and at most 200 bytes."
            )
        # Two trials in one folder would write over each other's results.
        folder = f"{folder}_{trial_id}" if folder.lower() in self.taken else folder
        self.taken.add(folder.lower())
        return trial.name, tag, folder


def safe(text: str) -> str:
    return _UNSAFE.sub("_", text).strip("_") or "_"


def _shown(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else safe(str(to_plain(value, stable=True)))[:40]
