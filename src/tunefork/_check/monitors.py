"""Finds the places in Python code that ask for a logged name."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tunefork._check.names import ANY, in_template
from tunefork._check.program import Program, Source, source_of
from tunefork._check.resolver import Resolver
from tunefork._check.shapes import Items, Outside, Table, Values, subscript, texts
from tunefork._check.syntax import Function, call_of, class_of, function_of, last_name, parent, scope_of

TUNE_CALLBACKS = ("TuneReportCallback", "TuneReportCheckpointCallback")
# The arguments that hold names, with their positions.
_WATCHERS = {
    "ModelCheckpoint": {"filename": 1, "monitor": 2},
    "EarlyStopping": {"monitor": 0},
    "ReduceLROnPlateau": {"monitor": 1},
    **{name: {"metrics": 0} for name in TUNE_CALLBACKS},
    "PyTorchLightningPruningCallback": {"monitor": 1},
}
_OURS = re.compile(r"lightning|^tunefork\.", re.I)
_SCHEDULER_KEYS = ("scheduler", "lr_scheduler")


@dataclass(frozen=True)
class Monitor:
    who: str
    kind: str
    """"monitor", "filename" or "metrics"."""
    node: ast.expr
    """Where the name is written."""
    maker: ast.expr
    """The call or dict that the name is given to."""
    values: Callable[[Resolver], Values]

    def wanted(self, resolver: Resolver) -> list[tuple[str, ...]]:
        """The names asked for, in groups of alternatives: the code may pick any one of a group."""
        groups: list[Values] = []
        plain: Values = []
        for value in self.values(resolver):
            if self.kind == "metrics" and isinstance(value, Table):
                groups += [held() for _, held in value.entries]
            elif self.kind == "metrics" and isinstance(value, Items):
                groups += [item() for item in value.items]
            elif self.kind == "filename":
                groups += [[name] for name in in_template(texts([value])[0])]
            elif value:
                plain.append(value)
        if self.kind == "filename" and len(self.values(resolver)) > 1:
            groups = [[name for group in groups for name in group]]
        groups += [[value] for value in plain] if self._takes_each(resolver) else [plain]
        names = (tuple(texts(group)) for group in groups)
        return [group for group in dict.fromkeys(names) if not any(ANY in name for name in group)]

    def _takes_each(self, resolver: Resolver) -> bool:
        if isinstance(self.node, ast.IfExp):
            return isinstance(self.node.body, ast.Constant) and isinstance(self.node.orelse, ast.Constant)
        bindings = source_of(self.node).index.bound_at(self.node) if isinstance(self.node, ast.Name) else []
        if len(bindings) != 1:
            return False
        function = scope_of(bindings[0])
        if isinstance(bindings[0], ast.arg) and isinstance(function, Function):
            return bool(resolver.callers(function))
        return isinstance(parent(bindings[0]), ast.For | ast.comprehension)


def monitors_in(resolver: Resolver, source: Source) -> Iterator[Monitor]:
    makers = [*_WATCHERS, *_subclass_names(resolver.program)]
    if not any(word in source.text for word in ("monitor", "filename", *makers)):
        return
    index = source.index
    calls = dict.fromkeys(call for nodes in index.mentions.values() for call in map(call_of, nodes) if call)
    named = {node for name in makers for node in index.mentions.get(name, [])}
    for call in calls:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        if last_name(call) == "dict":
            yield from _in_scheduler_dict(resolver, call, keywords)
        elif call.func in named or last_name(call) == "__init__" or {"monitor", "filename"} & set(keywords):
            yield from _in_call(resolver, call, keywords)
    for node in index.dicts:
        pairs = zip(node.keys, node.values, strict=True)
        held = {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}
        yield from _in_scheduler_dict(resolver, node, held)
    for store in index.item_stores:
        function, statement = function_of(store), parent(store)
        if (
            function
            and function.name == "configure_optimizers"
            and isinstance(statement, ast.Assign)
            and getattr(store.slice, "value", None) == "monitor"
        ):
            yield _scheduler(statement.value, store)


def _subclass_names(program: Program) -> list[str]:
    above = (parent(node) for name in _WATCHERS for node in program.mentions(name))
    return [node.name for node in above if isinstance(node, ast.ClassDef)]


def _scheduler(node: ast.expr, maker: ast.expr) -> Monitor:
    return Monitor("the learning-rate scheduler", "monitor", node, maker, lambda r: r.value(node))


def _in_scheduler_dict(resolver: Resolver, node: ast.expr, held: dict[str, ast.expr]) -> Iterator[Monitor]:
    if "monitor" not in held:
        return
    function = function_of(node)
    keys = [key for key in _SCHEDULER_KEYS if key in held]
    schedulers = [value for key in keys for value in resolver.value(held[key])]
    for _ in _SCHEDULER_KEYS:
        schedulers = [
            inner
            for value in schedulers
            for inner in (subscript([value], ["scheduler"]) if isinstance(value, Table) else [value])
        ]
    # Lightning never looks up the monitor of any other scheduler, and a dict of strings is a config.
    unused = schedulers and all(
        value is None
        or (isinstance(value, str) and value != ANY)
        or (isinstance(value, Outside) and value.package == "torch" and "Plateau" not in value.name)
        for value in schedulers
    )
    if unused and "reduce_on_plateau" not in held:
        return
    cls = class_of(node)
    if cls and False in resolver.attribute(cls, "automatic_optimization"):
        return
    if (function and function.name == "configure_optimizers") or (keys and function):
        yield _scheduler(held["monitor"], node)


def _in_call(resolver: Resolver, call: ast.Call, keywords: dict[str, ast.expr]) -> Iterator[Monitor]:
    cls = class_of(call)
    callees = resolver.value(call.func)
    if last_name(call) == "__init__":
        is_super = isinstance(call.func, ast.Attribute) and last_name(call.func.value) == "super"
        callees = resolver.classes.lineage(cls)[1:2] if cls and is_super else []
    watchers = set()
    for callee in callees:
        bases: Values = [callee]
        if isinstance(callee, ast.ClassDef) and not resolver.classes.member(callee, "__init__"):
            bases = resolver.classes.lineage(callee)
        for base in bases:
            if isinstance(base, Outside) and base.name in _WATCHERS and _OURS.search(base.dotted):
                watchers.add(base.name)
    for watcher in sorted(watchers):
        for kind, position in _WATCHERS[watcher].items():
            node = keywords.get(kind) or (call.args[position] if position < len(call.args) else call)
            parts: list[ast.expr] = [node]
            if kind == "metrics" and isinstance(node, ast.Dict) and all(node.keys):
                parts = node.values
            elif kind == "metrics" and isinstance(node, ast.List | ast.Tuple):
                parts = node.elts
            for part in parts:
                values = partial(_argument, call, kind, position, None if part is call else part)
                yield Monitor(watcher, kind, part, call, values)


def _argument(call: ast.Call, name: str, position: int, node: ast.expr | None, resolver: Resolver) -> Values:
    if node is None or node in call.args:
        return resolver.argument(call, name, position, ())
    return resolver.value(node)
