"""How PBT changes a config that it has copied."""

from __future__ import annotations

import numbers
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunefork._errors import OptionError
from tunefork._space.domains import Categorical, Domain, Float, Function, Integer, Normal
from tunefork._space.sampling import drawn, seeded_globals
from tunefork._space.tree import Path, assigned, has_path, name_of, value_at
from tunefork._values import Config


class Mutations:
    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise OptionError(f"hyperparam_mutations must be a dict, not {given!r}.")
        self._domains = dict(_domains(given, ()))

    def __bool__(self) -> bool:
        return bool(self._domains)

    def filled(self, config: Config, rng: random.Random) -> Config:
        """`config` with a first value for each mutated key that it lacks."""
        missing = [path for path in self._domains if not has_path(config, path)]
        values = {path: _draw(self._domains[path], config, rng) for path in missing}
        # A choice may hold further ranges.
        filled: Config = drawn(assigned(config, values), rng)
        return filled

    def mutated(
        self, config: Config, resample: float, factors: tuple[float, float], rng: random.Random
    ) -> Config:
        changes = {}
        for path, domain in self._domains.items():
            if rng.random() < resample or not has_path(config, path):
                changes[path] = _draw(domain, config, rng)
            else:
                changes[path] = _perturbed(value_at(config, path), domain, config, factors, rng)
        mutated: Config = drawn(assigned(config, changes), rng)
        return mutated


def _domains(given: Mapping[str, Any], under: Path) -> Iterator[tuple[Path, Domain]]:
    for key, value in given.items():
        path = (*under, key)
        if isinstance(value, Mapping) and "grid_search" not in value:
            yield from _domains(value, path)
        elif isinstance(value, Domain):
            yield path, value
        elif isinstance(value, (list, tuple)) and any(isinstance(item, Domain) for item in value):
            raise OptionError(
                f"hyperparam_mutations[{name_of(path)!r}] is a list of ranges, but a list here means a choice. "
                "To mutate the entries of a list or tuple, give a dict by position: {0: ..., 1: ...}."
            )
        elif isinstance(value, (list, tuple, range)):
            yield path, Categorical(value)
        elif callable(value):
            yield path, Function(_without_arguments(value))
        else:
            raise OptionError(
                f"hyperparam_mutations[{name_of(path)!r}] is {value!r}. Give a list, a range such as "
                "tune.uniform(0, 1), a function of no arguments, or a dict of those."
            )


def _without_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike `sample_from`, a mutation must not get the config in place of a default, as in `lambda low=0: ...`."""
    import inspect

    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return function
    return lambda: function()


def _draw(domain: Domain, config: Config, rng: random.Random) -> Any:
    if isinstance(domain, Function):
        with seeded_globals(rng):
            return domain.call(config)
    return domain.draw(rng)


def _perturbed(
    value: Any, domain: Domain, config: Config, factors: tuple[float, float], rng: random.Random
) -> Any:
    which = int(rng.random() * 2)
    if isinstance(domain, Categorical):
        index = domain.index(value)
        if index is None:
            return domain.draw(rng)
        return domain.categories[min(max(index + (1, -1)[which], 0), len(domain.categories) - 1)]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return _draw(domain, config, rng)
    factor, number = factors[which], float(value)
    if not isinstance(domain, (Float, Integer, Normal)):
        # A function has no bounds, and only what it returns tells whether it deals in whole numbers.
        sample = _draw(domain, config, rng)
        if isinstance(sample, numbers.Integral):
            # Nothing says that zero is allowed, as for a batch size it is not.
            moved = _stepped(round(number), factor)
            return moved if moved > 0 or round(number) < 0 else round(number)
        return number * factor if number else sample
    if domain.q:
        return domain.nearest(_stepped(round(number / domain.q), factor) * domain.q)
    # No factor moves a zero.
    return domain.nearest(number * factor) if number else domain.draw(rng)


def _stepped(count: int, factor: float) -> int:
    """A whole number times `factor`, moved by at least one: 2 * 1.2 and 2 * 0.8 both round back to 2."""
    moved = round(count * factor)
    if moved != count or factor == 1:
        return moved
    return count + (1 if (factor > 1) == (count >= 0) else -1)
