"""Gathers the names that a model, or the code around it, logs."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tunefork._check.names import ANY
from tunefork._check.program import LIBRARIES, Source, source_of
from tunefork._check.resolver import Resolver
from tunefork._check.shapes import Outside, Value, elements, given, subscript, texts
from tunefork._check.syntax import (
    Function,
    call_of,
    class_of,
    function_of,
    is_self,
    is_stored,
    last_name,
    method_of,
    parent,
)

_STEP_HOOK = re.compile(
    r"training_step(_end)?|on_train_batch_(start|end)|on_(before|after)_(backward|optimizer_step|zero_grad)"
    r"|backward|optimizer_(step|zero_grad)|configure_gradient_clipping"
)
_EPOCH_HOOK = re.compile(
    r"(validation|test)_step(_end)?|(training|validation|test)_epoch_end"
    r"|on_(train|validation|test)_(start|epoch_start|epoch_end)|on_(validation|test)_batch_(start|end)"
)
# Packages that build an object named elsewhere, or a network that a model wraps.
_BUILDERS = ("hydra", "omegaconf", "torchvision", "timm", "transformers", "optuna_integration")
_CALLBACK = re.compile(r"Callback$|lightning.*\.callbacks\.")
_OTHER_LOGGER = re.compile(r"logger|logging|experiment|wandb|writer|console|accelerator|^_?(log|run)$", re.I)


def _is_silent(base: Value) -> bool:
    """Whether a class whose source is not read is known to log nothing."""
    return isinstance(base, Outside) and (
        base.package in (*LIBRARIES, "typing_extensions", "huggingface_hub", *sys.stdlib_module_names)
        or base.dotted in ("object", "LightningModule", "pl.LightningModule", "L.LightningModule")
    )


def is_foreign(value: Outside) -> bool:
    """Whether a model, callback or function whose source is not read may log."""
    return not _is_silent(value) and value.package not in _BUILDERS and not hasattr(builtins, value.dotted)


def logged_by(resolver: Resolver, model: ast.ClassDef) -> set[str]:
    """What the model's own methods log."""
    family = resolver.classes.ancestors(model)
    sources = dict.fromkeys(map(source_of, family))
    is_seen = all(base in family or _is_silent(base) for base in resolver.classes.lineage(model))
    if not is_seen or any(source.hides(".log") for source in sources):
        return {ANY}
    selves = (node for source in sources for node in source.index.mentions.get("self", []))
    if any(_is_lent(resolver, node) for node in selves if class_of(node) in family):
        return {ANY}
    names: set[str] = set()
    for node in (node for source in sources for node in _log_mentions(source)):
        if is_self(node.value) and class_of(node) in family and resolver.may_run(node):
            names.update(_names(resolver, node))
            if ANY in names:
                break
    return names


def logged_from_outside(resolver: Resolver, source: Source) -> set[str]:
    """What the callbacks and functions in a file log on a model's behalf."""
    if source.hides("module.log"):
        return {ANY}
    names: set[str] = set()
    if not re.search(r"\.log(_dict)?\b|callback_metrics", source.text):
        return names
    for node in _log_mentions(source):
        owner = node.value
        if is_self(owner):
            cls = class_of(node)
            # Lightning lends the model's `log` to each callback.
            if not cls or not any(_CALLBACK.search(base.dotted) for base in resolver.classes.outside(cls)):
                continue
        elif (
            _OTHER_LOGGER.search(last_name(owner))
            or (call_of(node) is None and not re.search("module|model|self", last_name(owner)))
            or all(isinstance(value, Outside | Path) for value in resolver.value(owner))
        ):
            continue
        names.update(_names(resolver, node))
    for use in source.index.mentions.get("callback_metrics", []):
        if isinstance(parent(use), ast.Subscript | ast.Attribute):
            names.update(name for keys, _ in resolver.additions(use, ()) for name in texts(keys()))
    return names


def rate_names(resolver: Resolver, source: Source) -> Iterator[str]:
    """LearningRateMonitor logs a scheduler's rate under the `name` in its dict."""
    for node in source.index.dicts:
        if {"scheduler", "name"} <= {key.value for key in node.keys if isinstance(key, ast.Constant)}:
            for name in texts(subscript(resolver.value(node), ["name"])):
                yield from (name, f"{name}/{ANY}", f"{name}-{ANY}")


def _log_mentions(source: Source) -> list[ast.Attribute]:
    mentions = source.index.mentions
    every = (*mentions.get("log", []), *mentions.get("log_dict", []))
    return [node for node in every if isinstance(node, ast.Attribute) and not is_stored(node)]


def _is_lent(resolver: Resolver, node: ast.AST) -> bool:
    """Whether `self` is handed to code that is not read, which may log on its behalf."""
    call = parent(parent(node)) if isinstance(parent(node), ast.keyword) else parent(node)
    if not isinstance(call, ast.Call) or call.func is node:
        return False
    return any(is_foreign(callee) for callee in resolver.value(call.func) if isinstance(callee, Outside))


def _only_forwards(call: ast.Call) -> bool:
    """Whether this is `super().log(*args, ...)` in an override, whose own callers give the names."""
    method = method_of(call)
    if not method or method.name != last_name(call) or not method.args.vararg or len(method.args.args) > 1:
        return False
    first = call.args[0] if call.args else None
    return (
        isinstance(first, ast.Starred)
        and isinstance(first.value, ast.Name)
        and source_of(call).index.bound_at(first.value) == [method.args.vararg]
        and not any(keyword.arg in ("on_step", "on_epoch") for keyword in call.keywords)
        and not any(
            last_name(node) in ("setdefault", "update") or is_stored(node) for node in ast.walk(method)
        )
    )


def _names(resolver: Resolver, mention: ast.Attribute) -> list[str]:
    call = call_of(mention)
    if call is None:
        # The method is handed on, as in `partial(self.log, sync_dist=True)`.
        return [] if isinstance(parent(mention), ast.Attribute) else [ANY]
    if _only_forwards(call):
        return []
    if mention.attr == "log_dict":
        names = elements(resolver.argument(call, "dictionary", 0, (), given([ANY])))
    elif (
        len(call.args) + len(call.keywords) >= 2
        or any(isinstance(a, ast.Starred) for a in call.args)
        or any(keyword.arg is None for keyword in call.keywords)
    ):
        names = resolver.argument(call, "name", 0, (), given([ANY]))
    else:
        return []
    suffixes = ("", "_step", "_epoch") if _may_fork(resolver, call, mention.attr) else ("",)
    return [name + suffix for name in texts(names) for suffix in suffixes] if names else []


def _may_fork(resolver: Resolver, call: ast.Call, method: str) -> bool:
    """Lightning adds `_step` and `_epoch` only to a name that is logged both ways."""
    first = 4 if method == "log" else 3
    on_step = resolver.argument(call, "on_step", first, (), given([None]))
    on_epoch = resolver.argument(call, "on_epoch", first + 1, (), given([None]))
    if any(on_step) and any(on_epoch):
        return True
    if any(on_step) and None in on_epoch:
        return _may_run_outside(resolver, function_of(call), _STEP_HOOK, set())
    if any(on_epoch) and None in on_step:
        return _may_run_outside(resolver, function_of(call), _EPOCH_HOOK, set())
    return False


def _may_run_outside(
    resolver: Resolver, function: Function | None, hooks: re.Pattern[str], seen: set[Function]
) -> bool:
    if function is None:
        return True
    if function in seen:
        return False
    seen.add(function)
    callers = resolver.callers(function)
    is_hook = _STEP_HOOK.fullmatch(function.name) or _EPOCH_HOOK.fullmatch(function.name)
    if not hooks.fullmatch(function.name) and (is_hook or not callers):
        return True
    return any(_may_run_outside(resolver, function_of(c) if c else None, hooks, seen) for c in callers)
