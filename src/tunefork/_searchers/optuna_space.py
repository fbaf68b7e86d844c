"""Translates between a search space and the flat parameters of an Optuna trial."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from tunefork._errors import OptionError
from tunefork._space.domains import Categorical, Domain, Float, Function, Integer
from tunefork._space.tree import (
    Path,
    assigned,
    has_path,
    is_grid,
    leaves,
    name_of,
    overlaid,
    value_at,
    varies,
)
from tunefork._values import Config, flatten, to_plain

if TYPE_CHECKING:
    from optuna import Trial

Space: TypeAlias = Config | Callable[[Any], Config | None]

_STORABLE = (type(None), bool, int, float, str)


def with_domains(space: Config) -> Config:
    """`space` with Optuna's distributions turned into domains. Refuses a grid."""
    from optuna import distributions

    domains: dict[Path, Domain] = {}
    for path, leaf in leaves(space):
        if is_grid(leaf):
            raise OptionError(
                f"OptunaSearch can't expand the grid_search at {name_of(path)!r}. Use tune.choice for it, with "
                "sampler=optuna.samplers.BruteForceSampler() to try every combination."
            )
        if isinstance(leaf, distributions.FloatDistribution):
            domains[path] = _Steps(leaf.low, leaf.high, leaf.log, leaf.step)
        elif isinstance(leaf, distributions.IntDistribution):
            domains[path] = _Steps(leaf.low, leaf.high, leaf.log, leaf.step, whole=True)
        elif isinstance(leaf, distributions.CategoricalDistribution):
            domains[path] = Categorical(leaf.choices)
    converted: Config = assigned(space, domains)
    return converted


class _Steps(Domain):
    """A range of Optuna's. Its steps count from `low`, whereas ours are multiples of `q`."""

    def __init__(self, low: Any, high: Any, log: bool, step: Any, whole: bool = False) -> None:
        self._range = (low, high, log, step, whole)

    def suggest(self, trial: Trial, name: str) -> float:
        low, high, log, step, whole = self._range
        suggest = trial.suggest_int if whole else trial.suggest_float
        return suggest(name, low, high, step=step, log=log)


def suggested(space: Space, trial: Trial) -> Config:
    """The config for `trial`. Any `sample_from` is left in it, for the tuner to call."""
    if not callable(space):
        config: Config = _filled(space, trial, ())
        return config
    constants = space(trial)
    if constants is not None and not isinstance(constants, dict):
        raise OptionError(
            f"A define-by-run function must return None or a dict of constants, not {constants!r:.80}. "
            "It only describes the space: the training belongs in the trainable."
        )
    nested = assigned({}, {tuple(name.split("/")): value for name, value in trial.params.items()})
    return overlaid(nested, constants or {})


def parameters(space: Space, config: Config) -> dict[str, Any]:
    """The parameters for which `suggested` gives `config`, as far as that goes."""
    if callable(space):
        return {name: value for name, value in flatten(to_plain(config)).items() if type(value) in _STORABLE}
    return _parameters(space, overlaid(space, config), ())


def _filled(node: Any, trial: Trial, above: Path) -> Any:
    values = {path: _value(leaf, trial, (*above, *path)) for path, leaf in leaves(node) if _is_searched(leaf)}
    return assigned(node, values)


def _value(domain: Domain, trial: Trial, path: Path) -> Any:
    name = name_of(path)
    if isinstance(domain, _Steps):
        return domain.suggest(trial, name)
    if isinstance(domain, Categorical):
        if _is_storable(domain):
            return trial.suggest_categorical(name, domain.categories)
        index = trial.suggest_categorical(name, range(len(domain.categories)))
        return _filled(domain.categories[index], trial, (*path, index))
    # Optuna has no range that is both logarithmic and stepped.
    if isinstance(domain, Integer):
        step = 1 if domain.log else domain.q
        return domain.nearest(trial.suggest_int(name, domain.first, domain.last, step=step, log=domain.log))
    if isinstance(domain, Float):
        q = None if domain.log else domain.q
        return domain.nearest(trial.suggest_float(name, domain.lower, domain.upper, step=q, log=domain.log))
    return domain.from_unit(trial.suggest_float(name, 0.0, 1.0))


def _parameters(node: Any, given: Any, above: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, domain in leaves(node):
        if not _is_searched(domain) or not has_path(given, path) or value_at(given, path) is domain:
            continue
        value, name = value_at(given, path), name_of((*above, *path))
        if isinstance(domain, Categorical):
            index = _choice(domain, value)
            if index is None:
                raise OptionError(f"A given point has {name}={value!r}, which is not one of its choices.")
            found[name] = domain.categories[index] if _is_storable(domain) else index
            found.update(_parameters(domain.categories[index], value, (*above, *path, index)))
        else:
            found[name] = (
                to_plain(value) if isinstance(domain, (Float, Integer, _Steps)) else domain.to_unit(value)
            )
    return found


def _choice(domain: Categorical, value: Any) -> int | None:
    index = domain.index(value)
    fitting = (index for index, each in enumerate(domain.categories) if varies(each) and _fits(each, value))
    return next(fitting, None) if index is None else index


def _fits(node: Any, value: Any) -> bool:
    """Whether `value` can have been drawn from `node`."""
    if isinstance(node, Categorical):
        return _choice(node, value) is not None
    if isinstance(node, (Float, Integer)):
        return isinstance(value, (int, float)) and node.nearest(value) == value
    if isinstance(node, Domain):
        return True
    if not varies(node):
        return bool(to_plain(node) == to_plain(value))
    return all(has_path(value, path) and _fits(leaf, value_at(value, path)) for path, leaf in leaves(node))


def _is_searched(leaf: object) -> bool:
    return isinstance(leaf, Domain) and not isinstance(leaf, Function)


def _is_storable(domain: Categorical) -> bool:
    """Optuna keeps plain choices as they are, and takes True for 1. Others go by their number."""
    choices = domain.categories
    return all(type(each) in _STORABLE for each in choices) and len(set(choices)) == len(choices)
