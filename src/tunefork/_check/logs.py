"""Gathers the names that a model, or the code around it, logs."""

from __future__ import annotations

import ast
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
_OTHER_LOGGER = re.compile(r"logger|logging|experiment|wandb|writer|console|accelerator|^_?(log|run)$", re.I)


def is_silent(base: Value) -> bool:
    """Whether a class whose source is not read is known to log nothing."""
    return isinstance(base, Outside) and (
        base.package in (*LIBRARIES, "typing_extensions", "huggingface_hub", *sys.stdlib_module_names)
        or base.dotted in ("object", "LightningModule", "pl.LightningModule", "L.LightningModule")
    )


def logged_by(resolver: Resolver, model: ast.ClassDef) -> set[str]:
    """What the model's own methods log."""
    family = resolver.ancestors(model)
    if not all(base in family or is_silent(base) for base in resolver.lineage(model)):
        return {ANY}
    names: set[str] = set()
    for source in {source_of(cls) for cls in family}:
        if ".log" in source.unparsed:
            names.add(ANY)
        for node in _log_mentions(source):
            if (
                is_self(node.value)
                and class_of(node) in family
                and not _is_overridden(resolver, family, node)
            ):
                names.update(_names(resolver, node))
    return names


def logged_from_outside(resolver: Resolver, source: Source) -> set[str]:
    """What the callbacks and functions in a file log on a model's behalf."""
    names: set[str] = set()
    if not re.search(r"\.log(_dict)?\b|callback_metrics|LearningRateMonitor", source.text):
        return names
    for node in _log_mentions(source):
        owner = node.value
        if is_self(owner):
            cls = class_of(node)
            # Lightning lends the model's `log` to each callback.
            bases = resolver.lineage(cls) if cls else []
            if not any(isinstance(base, Outside) and base.name == "Callback" for base in bases):
                continue
        elif (
            _OTHER_LOGGER.search(last_name(owner))
            or (call_of(node) is None and not re.search("module|model|self", last_name(owner)))
            or all(isinstance(value, Outside | Path) for value in resolver.value(owner, {}))
        ):
            continue
        names.update(_names(resolver, node))
    for use in source.index.mentions.get("callback_metrics", []):
        if isinstance(parent(use), ast.Subscript | ast.Attribute):
            names.update(name for keys, _ in resolver.additions(use, {}) for name in texts(keys()))
    return names


def rate_names(resolver: Resolver, source: Source) -> Iterator[str]:
    """LearningRateMonitor logs a scheduler's rate under the `name` in its dict."""
    for node in source.index.dicts:
        if {"scheduler", "name"} <= {key.value for key in node.keys if isinstance(key, ast.Constant)}:
            for name in texts(subscript(resolver.value(node, {}), ["name"])):
                yield from (name, f"{name}/{ANY}", f"{name}-{ANY}")


def _log_mentions(source: Source) -> list[ast.Attribute]:
    mentions = source.index.mentions
    every = (*mentions.get("log", []), *mentions.get("log_dict", []))
    return [node for node in every if isinstance(node, ast.Attribute) and not is_stored(node)]


def _is_overridden(resolver: Resolver, family: list[ast.ClassDef], node: ast.AST) -> bool:
    method = method_of(node)
    return (
        method is not None
        and method not in resolver.definitions(family, method.name)
        and not resolver.callers(method)
    )


def _names(resolver: Resolver, mention: ast.Attribute) -> list[str]:
    call = call_of(mention)
    if call is None:
        # The method is handed on, as in `partial(self.log, sync_dist=True)`.
        return [] if isinstance(parent(mention), ast.Attribute) else [ANY]
    if mention.attr == "log_dict":
        names = elements(resolver.argument(call, "dictionary", 0, {}, given([ANY])))
    elif (
        len(call.args) + len(call.keywords) >= 2
        or any(isinstance(a, ast.Starred) for a in call.args)
        or any(keyword.arg is None for keyword in call.keywords)
    ):
        names = resolver.argument(call, "name", 0, {}, given([ANY]))
    else:
        return []
    suffixes = ("", "_step", "_epoch") if _may_fork(resolver, call, mention.attr) else ("",)
    return [name + suffix for name in texts(names) for suffix in suffixes] if names else []


def _may_fork(resolver: Resolver, call: ast.Call, method: str) -> bool:
    """Lightning adds `_step` and `_epoch` only to a name that is logged both ways."""
    first = 4 if method == "log" else 3
    on_step = resolver.argument(call, "on_step", first, {}, given([None]))
    on_epoch = resolver.argument(call, "on_epoch", first + 1, {}, given([None]))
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
