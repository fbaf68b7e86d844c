"""Works out the values that an expression may have, without running it."""

from __future__ import annotations

import ast
from functools import partial

from tunefork._check import formats
from tunefork._check.calls import Calls
from tunefork._check.hierarchy import Hierarchy, definitions
from tunefork._check.names import ANY, joined
from tunefork._check.program import Program
from tunefork._check.shapes import (
    Frame,
    Instance,
    Items,
    Lazy,
    Outside,
    Table,
    Value,
    Values,
    elements,
    entries,
    given,
    once,
    subscript,
    texts,
    unknown,
)
from tunefork._check.syntax import Function, class_of, function_of, is_self

# Answers are remembered by expression and frame, so frames must be few. Further out than this many
# calls, a parameter stands for what any caller passes.
_MOST_CALLS = 2
# Past these, the answer is ANY. They bound the stack, and the time that generated code can take.
_DEEPEST = 40
_MOST_STEPS = 20_000
_MOST_VALUES = 500
_SAME_MODEL = ("to", "cuda", "cpu", "train", "eval", "float", "double", "half", "load_from_checkpoint")
_SAME_CONTENTS = ("list", "tuple", "set", "sorted", "reversed", "copy.copy", "copy.deepcopy", "torch.compile")


class Resolver(Calls):
    def __init__(
        self, program: Program, classes: Hierarchy | None = None, model: ast.ClassDef | None = None
    ) -> None:
        # Each base class gets a resolver of its own, so that no limit reached elsewhere can hide it.
        classes = classes or Hierarchy(program, lambda base: Resolver(program, self.classes).value(base))
        super().__init__(program, classes, model)
        self._known: dict[tuple[ast.AST, Frame], Values] = {}
        self._depth = 0
        self._steps = 0

    def value(self, node: ast.AST, frame: Frame = ()) -> Values:
        if isinstance(node, ast.Constant):
            held = node.value
            return [held if isinstance(held, str | None) or (isinstance(held, int) and held < 2**63) else ANY]
        if (node, frame) not in self._known:
            self._steps = self._steps + 1 if self._depth else 0
            if self._depth > _DEEPEST or self._steps > _MOST_STEPS:
                return [ANY]
            # For a question that leads back here.
            self._known[node, frame] = [ANY]
            self._depth += 1
            try:
                values = list(dict.fromkeys(self._evaluate(node, frame)))
            finally:
                self._depth -= 1
            if 0 < len(values) <= _MOST_VALUES:
                self._known[node, frame] = values
        return self._known[node, frame]

    def _evaluate(self, node: ast.AST, frame: Frame) -> Values:
        match node:
            case ast.Name():
                return self.variable(node, frame)
            case ast.Attribute(owner, name) | ast.Subscript(owner, ast.Constant(str(name))) if (
                isinstance(owner, ast.Attribute) and owner.attr == "hparams" and is_self(owner.value)
            ):
                return self._hyperparameter(node, name)
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                return self._inherited(node, name)
            case ast.Attribute(owner, name):
                return [value for each in self.value(owner, frame) for value in self.attribute(each, name)]
            case ast.Subscript(owner, index) if not isinstance(index, ast.Slice):
                return subscript(self.value(owner, frame), self.value(index, frame))
            case ast.JoinedStr(parts):
                return [*joined([texts(self.value(part, frame)) for part in parts])]
            case ast.FormattedValue(inner, -1 | 115, None) | ast.NamedExpr(_, inner):
                return self.value(inner, frame)
            case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right):
                return self._operation(self.value(left, frame), operator, self.value(right, frame))
            case ast.IfExp(_, first, second):
                return self.value(first, frame) + self.value(second, frame)
            case ast.BoolOp(ast.Or(), choices):
                found = [value for choice in choices[:-1] for value in self.value(choice, frame) if value]
                return found + self.value(choices[-1], frame)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                ordered = not any(isinstance(item, ast.Starred) for item in items)
                return [Items(tuple(self.lazy(item, frame) for item in items), ordered)]
            case ast.Starred(inner):
                return elements(self.value(inner, frame))
            case ast.ListComp(item) | ast.SetComp(item) | ast.GeneratorExp(item):
                return [Items((self.lazy(item, frame),))]
            case ast.DictComp(key, held):
                return [Table(((self.lazy(key, frame), self.lazy(held, frame)),))]
            case ast.Dict():
                pairs: list[tuple[Lazy, Lazy]] = []
                for label, held in zip(node.keys, node.values, strict=True):
                    if label is None:
                        pairs += entries(self.value(held, frame))
                    else:
                        pairs.append((self.lazy(label, frame), self.lazy(held, frame)))
                return [Table(tuple(dict.fromkeys(pairs)))]
            case ast.Call():
                return self._call(node, frame)
        return [ANY]

    def _hyperparameter(self, node: ast.AST, name: str) -> Values:
        cls = class_of(node)
        values: Values = []
        for heir in self.selves(cls) if cls else []:
            initialisers = [
                each for base in self.classes.ancestors(heir) for each in definitions([base], "__init__")
            ]
            parameters = [
                parameter
                for each in initialisers
                if isinstance(each, Function)
                for parameter in (*each.args.args, *each.args.kwonlyargs)
                if parameter.arg == name
            ]
            values += self.parameter(parameters[0]) if parameters else [ANY]
        return values

    def _inherited(self, node: ast.AST, name: str) -> Values:
        cls = class_of(node)
        values: Values = []
        for heir in self.selves(cls) if cls else []:
            family = self.classes.ancestors(heir)
            later = family[family.index(cls) + 1 :] if cls in family else []
            values += [each if isinstance(each, Function) else ANY for each in definitions(later, name)]
        return values

    def _operation(self, left: Values, operator: ast.operator, right: Values) -> Values:
        if isinstance(operator, ast.BitOr):
            return [Table(entries(left + right))]
        if isinstance(operator, ast.Add):
            if any(isinstance(value, Items) for value in (*left, *right)):
                return [Items((once(partial(elements, left + right)),))]
            # Numbers would be summed, not joined.
            return [*joined([[v if isinstance(v, str) else ANY for v in side] for side in (left, right)])]
        if isinstance(operator, ast.Mod):

            def field(key: str | int) -> Values:
                return [
                    v for r in right for v in (subscript([r], [key]) if isinstance(r, Items | Table) else [r])
                ]

            return [name for template in texts(left) for name in formats.percents(template, field)]
        return [ANY]

    def returned(self, function: Function, frame: Frame) -> Values:
        values: Values = []
        for node in ast.walk(function):
            if isinstance(node, ast.Yield | ast.YieldFrom):
                return [ANY]
            if isinstance(node, ast.Return) and node.value and function_of(node) is function:
                values += self.value(node.value, frame)
        return values or [ANY]

    def _call(self, call: ast.Call, frame: Frame) -> Values:
        if not isinstance(call.func, ast.Attribute) or is_self(call.func.value):
            return [v for callee in self.value(call.func, frame) for v in self._result(callee, call, frame)]
        name = call.func.attr
        values: Values = []
        for owner in self.value(call.func.value, frame):
            if owner is None:
                continue
            if isinstance(owner, str) and owner != ANY:
                values += self._string_method(owner, name, call, frame)
            elif name == "clone" and any(keyword.arg == "prefix" for keyword in call.keywords):
                # Only a metric collection takes this, wherever it came from.
                values.append(self._collection(call, None, frame))
            elif isinstance(owner, Table):
                values += self._table_method(owner, name, call, frame)
            elif isinstance(owner, Instance | ast.ClassDef) and name in _SAME_MODEL:
                values.append(owner if isinstance(owner, Instance) else Instance(owner))
            elif isinstance(owner, Outside) and owner.call and name in _SAME_MODEL:
                values.append(owner)
            else:
                values += [
                    v for callee in self.attribute(owner, name) for v in self._result(callee, call, frame)
                ]
        return values

    def _result(self, callee: Value, call: ast.Call, frame: Frame) -> Values:
        if isinstance(callee, ast.ClassDef):
            return [Instance(callee)]
        if isinstance(callee, Function):
            return self.returned(callee, (*frame, (call, callee))[-_MOST_CALLS:])
        if isinstance(callee, Table) and callee.is_metrics:
            return [Table(callee.entries)]
        if not isinstance(callee, Outside) or callee.call:
            return [ANY]
        first = self.lazy(call.args[0], frame) if call.args else given([Items(())])
        if callee.dotted in ("dict", "collections.OrderedDict"):
            return [Table(tuple(self.merged(call, frame)))]
        if callee.dotted == "getattr" and len(call.args) > 1:
            names = texts(self.value(call.args[1], frame))
            found = [
                [ANY] if ANY in name else self.attribute(owner, name) for owner in first() for name in names
            ]
            return [v for values in (*found, *(self.value(a, frame) for a in call.args[2:])) for v in values]
        if callee.dotted == "dataclasses.field":
            return self.argument(call, "default", None, frame)
        if callee.dotted == "str":
            return [*texts(first())]
        if callee.dotted in _SAME_CONTENTS:
            same = "." in callee.dotted
            return first() if same else [Items((once(lambda: elements(first())),))]
        if callee.dotted in ("zip", "enumerate"):
            columns: list[Lazy] = [once(partial(elements, self.value(each, frame))) for each in call.args]
            row = Items(tuple(columns if callee.dotted == "zip" else [unknown, *columns]), ordered=True)
            return [Items((given([row]),))]
        if callee.package == "torchmetrics" and callee.name == "MetricCollection":
            return [self._collection(call, None, frame)]
        return [Outside(callee.dotted, call, frame)]

    def _collection(self, call: ast.Call, position: int | None, frame: Frame) -> Table:
        prefixes = self.argument(call, "prefix", position, frame, given([""]))
        keys = joined([texts(prefix or "" for prefix in prefixes), [ANY]])
        return Table(((given([*keys]), unknown),), is_metrics=True)

    def _table_method(self, table: Table, name: str, call: ast.Call, frame: Frame) -> Values:
        if name == "items":
            return [Items(tuple(given([Items(entry, ordered=True)]) for entry in table.entries))]
        if name in ("keys", "values"):
            return [Items(tuple(entry[name == "values"] for entry in table.entries))]
        if name in ("get", "pop") and call.args:
            fallback = self.value(call.args[1], frame) if len(call.args) > 1 else [None]
            return subscript([table], self.value(call.args[0], frame)) + fallback
        if table.is_metrics and name == "clone":
            return [self._collection(call, 0, frame)]
        if table.is_metrics and name in ("compute", "forward"):
            return [Table(table.entries)]
        return [table if name == "copy" or (table.is_metrics and name == "to") else ANY]

    def _string_method(self, text: str, name: str, call: ast.Call, frame: Frame) -> Values:
        def field(key: str | int) -> Values:
            return self.argument(call, str(key), key if isinstance(key, int) else None, frame)

        if name == "format":
            return [*formats.braces(text, field)]
        if name == "join" and len(call.args) == 1:
            values: Values = []
            for items in self.value(call.args[0], frame):
                if not (isinstance(items, Items) and items.ordered):
                    return [ANY]
                values += joined([part for item in items.items for part in ([text], texts(item()))][1:])
            return values
        if name in formats.PURE_METHODS:
            return [formats.applied(text, name, [texts(self.value(each, frame)) for each in call.args])]
        return [ANY]
