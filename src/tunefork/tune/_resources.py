"""Reads the ways in which Ray Tune scripts say what a trial needs."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from tunefork._errors import OptionError, did_you_mean
from tunefork._worker.protocol import Resources

_MISSPELT = {"cpus": "cpu", "num_cpus": "cpu", "gpus": "gpu", "num_gpus": "gpu"}


class PlacementGroupFactory:
    """Bundles of resources. Packed, they add up on one node; spread, each is a node of the trial."""

    bundles: list[dict[str, float]]
    strategy: str

    def __init__(self, bundles: Sequence[Mapping[str, float]], strategy: str = "PACK") -> None:
        if strategy not in ("PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD"):
            raise OptionError(
                f'strategy is {strategy!r}. Use "PACK" for one node, or "STRICT_SPREAD" for several.'
            )
        self.bundles, self.strategy = [dict(bundle) for bundle in bundles], strategy


def resources_from(request: Any) -> Resources:
    if request is None:
        return Resources()
    if isinstance(request, PlacementGroupFactory):
        return _from_bundles(request)
    if not isinstance(request, Mapping):
        raise OptionError(f'Resources must be a dict such as {{"cpu": 2, "gpu": 0.5}}, not {request!r}.')
    amounts: dict[str, float] = {}
    for name, amount in {**request, **(request.get("custom_resources") or {})}.items():
        if name == "custom_resources":
            continue
        plain = name.lower().removeprefix("extra_")
        if plain in _MISSPELT:
            raise OptionError(f"{name!r} is not a resource.{did_you_mean(name, [_MISSPELT[plain]])}")
        if isinstance(amount, bool) and plain == "gpu":
            amount = int(amount)
        if not isinstance(amount, numbers.Real) or not float(amount) >= 0:
            raise OptionError(f"The resource {name!r} needs an amount that is 0 or more, not {amount!r}.")
        key = plain if plain in ("cpu", "gpu", "memory", "nodes") else name
        amounts[key] = amounts.get(key, 0) + float(amount)
    gpu, nodes = amounts.pop("gpu", 0.0), amounts.pop("nodes", 1)
    if gpu > 1 and gpu % 1:
        raise OptionError(f"A trial can have a fraction of one GPU, or whole GPUs, but not {gpu:g}.")
    if nodes < 1 or nodes % 1:
        raise OptionError(f'"nodes" must be a whole number, 1 or more, not {nodes:g}.')
    # As in Ray Tune, a trial that names only GPUs is not held back by the count of CPUs.
    cpu = amounts.pop("cpu", 0.0 if gpu else 1.0)
    return Resources(cpu, gpu, tuple(sorted(amounts.items())), int(nodes))


def _from_bundles(factory: PlacementGroupFactory) -> Resources:
    bundles = [bundle for bundle in factory.bundles if any(bundle.values())]
    if not bundles:
        raise OptionError("PlacementGroupFactory was given no resources.")
    if factory.strategy == "STRICT_SPREAD":
        if any(bundle != bundles[0] for bundle in bundles):
            raise OptionError("Each node of a trial runs the same trainable, so their bundles must be equal.")
        return resources_from({**bundles[0], "nodes": len(bundles)})
    names = {name for bundle in bundles for name in bundle}
    return resources_from({name: sum(bundle.get(name, 0) for bundle in bundles) for name in names})
