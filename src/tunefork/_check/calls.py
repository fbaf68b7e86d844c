"""Matches arguments to parameters, in both directions."""

from __future__ import annotations

import ast
from functools import partial

from tunefork._check.lookup import Lookup
from tunefork._check.names import ANY
from tunefork._check.program import Program, source_of
from tunefork._check.shapes import Frame, Lazy, Table, Values, given, subscript, unknown
from tunefork._check.syntax import (
    Function,
    call_of,
    class_of,
    function_of,
    is_decorated,
    is_self,
    is_stored,
    last_name,
    parent,
    scope_of,
)


class Calls(Lookup):
    def __init__(self, program: Program, model: ast.ClassDef | None = None) -> None:
        super().__init__(program, model)
        self._callers: dict[Function, list[ast.Call | None]] = {}

    def argument(
        self, call: ast.Call, name: str, position: int | None, frame: Frame, default: Lazy = list
    ) -> Values:
        for keyword in call.keywords:
            if keyword.arg == name:
                return self.value(keyword.value, frame)
        if position is not None:
            if any(isinstance(argument, ast.Starred) for argument in call.args[: position + 1]):
                return [ANY]
            if position < len(call.args):
                return self.value(call.args[position], frame)
        spread = [value for k in call.keywords if k.arg is None for value in self.value(k.value, frame)]
        found = [subscript([value], [name]) or default() for value in spread]
        return [value for values in found for value in values] if spread else default()

    def passed(self, call: ast.Call, function: Function, parameter: ast.arg, frame: Frame) -> Values:
        signature = function.args
        if parameter is signature.vararg:
            return [ANY]
        if parameter is signature.kwarg:
            named = {each.arg for each in (*signature.args, *signature.kwonlyargs)}
            rest = [keyword for keyword in call.keywords if keyword.arg not in named]
            return [Table(tuple(self.merged(ast.Call(call.func, [], rest), frame)))]
        positional = [*signature.posonlyargs, *signature.args]
        position = positional.index(parameter) if parameter in positional else None
        if position is not None and self._fills_first(call, function):
            if position == 0:
                return [ANY]
            position -= 1
        return self.argument(call, parameter.arg, position, frame, self._default(function, parameter))

    def _fills_first(self, call: ast.Call, function: Function) -> bool:
        if not isinstance(scope_of(function), ast.ClassDef) or is_decorated(function, "staticmethod"):
            return False
        explicit = call.args and is_self(call.args[0]) and isinstance(call.func, ast.Attribute)
        return not (explicit and last_name(getattr(call.func, "value", None))[:1].isupper())

    def _default(self, function: Function, parameter: ast.arg) -> Lazy:
        signature = function.args
        positional = reversed([*signature.posonlyargs, *signature.args])
        defaults = dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
        defaults.update(zip(positional, reversed(signature.defaults), strict=False))
        default = defaults.get(parameter)
        return self.lazy(default, {}) if default else unknown

    def entered(self, call: ast.Call, function: Function, frame: Frame) -> Frame:
        parameters = [node for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]
        return {**frame, **{each: partial(self.passed, call, function, each, frame) for each in parameters}}

    def parameter(self, node: ast.arg) -> Values:
        function = scope_of(node)
        if not isinstance(function, Function):
            return [ANY]
        callers = self.callers(function)
        values = [v for call in callers for v in (self.passed(call, function, node, {}) if call else [ANY])]
        if not callers:
            values = self._default(function, node)()
        return values + self._configured(node.arg) if function.name == "__init__" and not callers else values

    def _configured(self, name: str) -> Values:
        return [value for config in self.program.configs.values() for value in config.values(name)]

    def fields(self, cls: ast.ClassDef, name: str) -> Values:
        """What callers and configs give to a field of a dataclass or the like."""
        declared = [
            last_name(statement.target)
            for base in reversed(self.ancestors(cls))
            for statement in base.body
            if isinstance(statement, ast.AnnAssign)
        ]
        if name not in declared or self.definitions(self.ancestors(cls), "__init__"):
            return []
        values = self._configured(name)
        for call in filter(None, map(call_of, self.program.mentions(cls.name))):
            values += self.argument(call, name, declared.index(name), {}, given([]))
        return values

    def callers(self, function: Function) -> list[ast.Call | None]:
        """The calls that may run the function. `None` stands for handing it to other code."""
        if function not in self._callers:
            self._callers[function] = [None]
            try:
                cls = scope_of(function)
                if function.name == "__init__" and isinstance(cls, ast.ClassDef):
                    found = self._constructions(cls, function)
                else:
                    found = [call_of(node) for node in self._references(function)]
            finally:
                del self._callers[function]
            self._callers[function] = found
        return self._callers[function]

    def _references(self, function: Function) -> list[ast.Name | ast.Attribute]:
        cls = scope_of(function)
        found: list[ast.Name | ast.Attribute] = []
        for node in self.program.mentions(function.name):
            if is_stored(node):
                continue
            if isinstance(node, ast.Attribute) and is_self(node.value):
                related = isinstance(cls, ast.ClassDef) and any(
                    class_of(node) in self.lineage(heir) for heir in self.selves(cls)
                )
                if not related:
                    continue
            values = self.value(node, {})
            if function in values or (ANY in values and isinstance(node, ast.Attribute)):
                found.append(node)
        return found

    def _constructions(self, cls: ast.ClassDef, initialiser: Function) -> list[ast.Call | None]:
        found: list[ast.Call | None] = []
        for heir in self.selves(cls):
            if initialiser in self.definitions(self.ancestors(heir), "__init__"):
                for node in self.program.mentions(heir.name):
                    if call_of(node) and heir in self.value(node, {}):
                        found.append(call_of(node))
            for base in self.ancestors(heir):
                for node in source_of(base).index.mentions.get("__init__", []):
                    method = function_of(node)
                    if method and parent(method) is base and initialiser in self.value(node, {}):
                        found.append(call_of(node))
        return list(dict.fromkeys(found))
