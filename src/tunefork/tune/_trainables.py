"""A trainable together with its parameters and resources."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tunefork._errors import OptionError
from tunefork._objects import ObjectRef, get
from tunefork._values import Config
from tunefork._worker.protocol import Resources
from tunefork._worker.trainable import Trainable, is_class
from tunefork.tune._resources import resources_from

_registered: dict[str, Any] = {}


@dataclass(frozen=True)
class Bound:
    """What `with_parameters` and `with_resources` give. It can be called like the function inside."""

    trainable: Callable[..., Any]
    name: str
    parameters: dict[str, Any] = field(default_factory=dict, repr=False)
    resources: Any = None

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, config: Config, **kwargs: Any) -> Any:
        return self.trainable(config, **{**self.parameters, **kwargs})

    def needs(self) -> Resources | Callable[[Config], Resources]:
        request = self.resources
        if request is None and is_class(self.trainable):
            own = getattr(self.trainable, "default_resource_request")  # noqa: B009
            request = None if own.__func__ is vars(Trainable)["default_resource_request"].__func__ else own
        if callable(request):
            return lambda config: resources_from(request(config))
        return resources_from(request)

    def takes_checkpoint_dir(self) -> bool:
        """Also checks, before any trial starts, that the function can be called as it will be."""
        import inspect

        if is_class(self.trainable):
            return False
        if inspect.iscoroutinefunction(self.trainable):
            raise OptionError(f"{self.name} is async. Give a plain function that calls asyncio.run on it.")
        try:
            signature = inspect.signature(self.trainable)
        except (TypeError, ValueError):
            return False
        older = "checkpoint_dir" in signature.parameters and "checkpoint_dir" not in self.parameters
        try:
            signature.bind({}, **self.parameters, **({"checkpoint_dir": None} if older else {}))
        except TypeError as error:
            raise OptionError(
                f"{self.name}{signature} can't be called with a config"
                f"{' and ' + ', '.join(self.parameters) if self.parameters else ''}: {error}. A trainable takes "
                "the config first; pass anything else with tune.with_parameters."
            ) from None
        return older


def with_parameters(trainable: Any, **kwargs: Any) -> Bound:
    """Pass large or fixed values, such as a data set, to every trial without putting them in the config."""
    inner = bound(trainable)
    values = {name: get(value) if isinstance(value, ObjectRef) else value for name, value in kwargs.items()}
    return replace(inner, parameters={**inner.parameters, **values})


def with_resources(trainable: Any, resources: Any) -> Bound:
    """Say what each trial needs: `{"cpu": 2, "gpu": 0.5}`, or a function from the config to such a dict."""
    if not callable(resources):
        resources_from(resources)
    return replace(bound(trainable), resources=resources)


def register_trainable(name: str, trainable: Any, warn: bool = True) -> None:
    """Let `name` stand for `trainable`."""
    _registered[name] = replace(bound(trainable), name=name)


def bound(trainable: Any) -> Bound:
    if isinstance(trainable, Bound):
        return trainable
    if isinstance(trainable, str):
        if trainable not in _registered:
            raise OptionError(
                f"No trainable is registered as {trainable!r}, and RLlib's algorithms are not offered by name. "
                "Write a function that builds the algorithm, and calls tune.report after each algo.train()."
            )
        return bound(_registered[trainable])
    if hasattr(trainable, "as_trainable") or type(trainable).__module__.startswith("ray.train"):
        raise OptionError(
            f"Ray Train's {type(trainable).__name__} is not offered. Pass the training function itself: a "
            "Lightning Trainer with devices=2 or num_nodes=2 works inside a trial, given tune.with_resources."
        )
    if isinstance(trainable, type) and not is_class(trainable):
        raise OptionError(f"The class {trainable.__name__} must be a subclass of tunefork's tune.Trainable.")
    if not callable(trainable):
        raise OptionError(
            f"The trainable must be a function or a Trainable subclass, not {trainable!r:.80}. "
            "Pass it without calling it."
        )
    named = getattr(trainable, "func", trainable)
    return Bound(trainable, getattr(named, "__name__", type(named).__name__).strip("<>"))
